"""Finds and breaks hangs, loops and dropped work in teams of agents."""
