"""Everything that watches a run: activities, waits, deadlines and recovery."""
