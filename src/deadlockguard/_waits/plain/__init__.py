"""Deadlocks on the locks that users already have, found by reading stacks and source."""
