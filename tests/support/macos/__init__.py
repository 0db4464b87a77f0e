"""The behaviour of psutil on macOS, emulated in any interpreter with this directory on its PYTHONPATH."""
