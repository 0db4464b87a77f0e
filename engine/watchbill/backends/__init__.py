"""Agent backends. Each one builds the command line of a turn and parses the program's output."""
