"""Logs, metrics and traces. They contain ids, states and codes, but no text written by a user or an agent."""
