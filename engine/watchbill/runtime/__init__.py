"""The commit loop, timers, effect dispatch and request types."""
