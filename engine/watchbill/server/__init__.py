"""The composition root, the daemon and leader discovery."""
