"""Every name that users type or parse, collected from the code. `tests/public_interface.txt` pins them.

Fields are listed by their path from a file, route or method, so a class can be renamed or moved freely.
"""

from pathlib import Path

from tests.support.public_interface import constants, http_api, python_api, schemas

SNAPSHOT_PATH = Path(__file__).parents[2] / "public_interface.txt"


def collect_names():
    modules = constants, http_api, python_api, schemas
    return sorted({name for module in modules for name in module.list_names()})
