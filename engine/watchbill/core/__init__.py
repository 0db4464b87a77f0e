"""State machines and policy.

The package is pure: it uses no database, clock, event loop or process, and its caller supplies the time.
"""
