"""Shell scripts as syntax trees: strict execution, and enumeration of their commands."""
