"""Records, state machines, events, effects and in-memory state."""
