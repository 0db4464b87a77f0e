"""Loading of the user's configuration files for an agent program."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError

T = TypeVar("T")


def read_user_file(path: Path, parse: Callable[[str], T], label: str | None = None) -> T:
    """Return the result of `parse` on the text of `path`, treating a missing file as empty.

    Raise `RequestError`, naming `label` or else `path`, if the file is unreadable or invalid. Ignoring the
    file could drop the user's deny rules or send requests to another provider.
    """
    try:
        return parse(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return parse("")
    except OSError as error:
        message = f"{error.strerror}; make the path a readable file"
    except ValidationError as validation_error:
        # The full error text quotes values, which may be API keys.
        first_error = validation_error.errors()[0]
        message = ": ".join([*map(str, first_error["loc"]), f"{first_error['msg']}; correct that file"])
    except ValueError as error:
        message = f"{error}; correct that file"
    raise RequestError(FailureCode.LAUNCH_FAILED, f"{label or path}: {message}")
