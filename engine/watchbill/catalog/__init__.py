"""A project's agents and settings, compiled into an immutable generation."""
