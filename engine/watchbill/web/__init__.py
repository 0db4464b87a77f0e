"""The HTTP interface: operations, queries and the dashboard, for callers that have the engine's token."""
