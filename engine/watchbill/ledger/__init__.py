"""The database: the current state, and the journal of every event that led to it."""
