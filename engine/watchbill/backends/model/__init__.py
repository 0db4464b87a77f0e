"""The `model` backend: a minimal built-in agent for any model API that pydantic-ai supports."""
