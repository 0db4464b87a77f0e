"""The `acp` backend: a bridge to any agent that implements the Agent Client Protocol."""
