"""Git worktrees: creating one per ticket, committing the agent's changes, and merging them into the target.

The public functions block and are thread-safe. They are idempotent: after a crash, a second call with the
same arguments completes the interrupted operation.
"""
