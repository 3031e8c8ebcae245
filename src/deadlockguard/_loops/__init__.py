"""Repetition, progress and meaning, for live runs and recorded ones."""
