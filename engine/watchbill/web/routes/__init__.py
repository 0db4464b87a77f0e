"""The routes under `/api`.

A route defined with a plain `def` runs in a thread, off the engine's event loop.
"""
