"""What `deadlockguard check` reads and writes."""
