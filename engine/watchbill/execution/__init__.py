"""Building the specification of a turn, and running it."""
