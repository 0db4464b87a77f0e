"""The command-line interface. Its modules import their dependencies lazily, to keep startup fast."""

import json
import sys

from watchbill.errors import UnavailableError, require_supported_platform

# Checked here because the modules that `main` imports fail on Windows before it could handle the error.
try:
    require_supported_platform()
except UnavailableError as error:
    if "--json" in sys.argv:
        sys.stdout.write(json.dumps({"ok": False, "errors": error.to_json_entries()}) + "\n")
    sys.exit(str(error))
