"""The record of an incident, its text, and the places where it goes."""
