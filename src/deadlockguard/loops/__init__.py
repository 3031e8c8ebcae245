"""The loop detector, for live runs and recorded ones."""
