"""Checks made before a run: the topology model, its rules and prompt lint."""
