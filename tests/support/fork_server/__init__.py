"""A fork server that starts Watchbill's programs from an interpreter that has already imported them.

Imports dominate the start-up time of a command, an engine or an adapter, and the suite starts hundreds. A
forked program is a real process with its own pid, file descriptors, cwd, network namespace, command line and
environment, so it can be found, stopped and killed like any other.

It cannot reveal a bug in a program's imports or their order. To use a fresh interpreter, mark the test
`cold`, or run `pytest --cold`, as CI also does. The fork server is used only on Linux.
"""
