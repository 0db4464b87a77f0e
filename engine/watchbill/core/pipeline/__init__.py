"""The step table, retry policy, review and the stall watchdog."""
