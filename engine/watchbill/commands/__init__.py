"""Every state-changing operation, and validation before submission."""
