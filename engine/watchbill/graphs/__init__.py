"""Task graphs, validated against a generation and resolved into plans."""
