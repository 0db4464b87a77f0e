"""Delegation, messages, missions, groups and authorization."""
