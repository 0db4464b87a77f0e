"""Turns that run as detached processes."""
