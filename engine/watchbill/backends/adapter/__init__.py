"""Code shared by Watchbill's two adapter programs: the ACP bridge and the model loop.

An adapter is an ordinary child process of its turn. It receives the `TurnRequest` and prints JSON events.
"""
