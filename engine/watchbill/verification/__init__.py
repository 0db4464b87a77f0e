"""Rules that validate a task's diff before its checks run. They read files only through `Diff`."""
