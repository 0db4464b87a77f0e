"""A seeded simulation: the real core and ledger with fake processes, under crashes and delayed events.

Every choice comes from one seeded generator. Invariants are checked against the ledger and the fake
processes, never against the core's memory. `driver.py` is the entry point.
"""
