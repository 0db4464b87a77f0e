"""Worktree provisioning: copied files, submodules, `setup`, and the environment of the worktree's processes.

`preparation` is the public interface. Its functions are idempotent, and most of them block.
"""
