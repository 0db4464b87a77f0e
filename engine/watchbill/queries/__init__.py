"""Read-only queries and the views that they return."""
