"""A start-up hook that applies the macOS emulation.

An interpreter without psutil cannot run an engine, and is not patched.
"""

import importlib.util
import os
import runpy

if importlib.util.find_spec("psutil"):
    runpy.run_path(os.path.join(os.path.dirname(__file__), "emulation.py"))["patch_psutil"]()
