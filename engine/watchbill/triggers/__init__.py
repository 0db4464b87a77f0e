"""Sources that start runs without an operator."""
