"""Things to wait for: guarded locks, values, people and plain locks."""
