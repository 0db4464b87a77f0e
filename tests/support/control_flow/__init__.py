"""A seeded simulation of branches, sub-graphs and loops, and the reference interpreter that predicts it."""
