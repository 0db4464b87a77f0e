"""The MCP interface to the agents' tools."""
