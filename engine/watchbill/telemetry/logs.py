"""The engine's log, in JSON Lines format."""

import json
import logging
import sys
import threading
import traceback
import warnings
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from watchbill.core.model.outcome import Outcome
from watchbill.errors import WatchbillError

if TYPE_CHECKING:
    from watchbill.runtime.batch_processor import BatchResult

log = logging.getLogger("watchbill.events")


def configure_json_logging() -> None:
    """Log JSON lines to stderr, including Python warnings and uncaught or unraisable exceptions."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLinesFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    warnings.showwarning = _log_warning
    sys.unraisablehook = threading.excepthook = _log_uncaught_exception


def _log_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: object = None,
    line: object = None,
) -> None:
    source = {"source": f"{filename}:{lineno}"}
    logging.getLogger("watchbill").warning("Python warned: %s", category.__name__, extra={"fields": source})


def _log_uncaught_exception(hook_arguments: "sys.UnraisableHookArgs | threading.ExceptHookArgs") -> None:
    if hook_arguments.exc_type is not SystemExit:
        logging.getLogger("watchbill").error("Uncaught exception", exc_info=hook_arguments.exc_value)


class JsonLinesFormatter(logging.Formatter):
    """A formatter of JSON lines.

    Exception messages and third-party messages may quote a prompt or a key, so it writes the error's type or
    the record's source location instead.
    """

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
        }
        if record.name.partition(".")[0] == "watchbill":
            arguments = tuple(
                _format_error_name(argument) if isinstance(argument, BaseException) else argument
                for argument in record.args or ()
            )
            entry |= {"message": str(record.msg) % arguments if arguments else str(record.msg)}
            entry |= getattr(record, "fields", {})
        else:
            entry["source"] = f"{record.pathname}:{record.lineno}"
        if record.exc_info and (error := record.exc_info[1]):
            entry["errors"] = _describe_error_chain(error)
        return json.dumps(entry)


def log_commit(batch: "BatchResult") -> None:
    """Log the run events, schedule events and unsuccessful turns in `batch`.

    All other events are recorded only in the journal.
    """
    if not log.isEnabledFor(logging.INFO):
        return
    for entry in batch.changes.journal:
        if entry.kind in ("run", "schedule"):
            fields = {entry.kind: entry.subject, "event": entry.event, "state": entry.state}
            log.info("%s %s", entry.kind.capitalize(), entry.state, extra={"fields": fields})
    for turn in batch.changes.turns:
        if turn.outcome not in (None, Outcome.COMPLETED):
            turn_fields = {"run": turn.run, "turn": turn.id, "session": turn.session}
            code = turn.reason.code if turn.reason else None
            log.info("Turn %s", turn.outcome, extra={"fields": turn_fields | {"code": code}})


def _format_error_name(error: BaseException) -> str:
    code = error.code if isinstance(error, WatchbillError) else None
    code = code or getattr(error, "strerror", None) or getattr(error, "sqlite_errorname", None)
    return f"{type(error).__name__}({code})" if code else type(error).__name__


def _describe_error_chain(error: BaseException) -> list[dict[str, object]]:
    """Return the type and stack of `error`, followed by those of its causes."""
    errors = [error]
    while (cause := errors[-1].__cause__ or errors[-1].__context__) and cause not in errors:
        errors.append(cause)
    return [
        {
            "type": _format_error_name(chained_error),
            "stack": [
                f"{frame.filename}:{frame.lineno} {frame.name}"
                for frame in traceback.extract_tb(chained_error.__traceback__)
            ],
        }
        for chained_error in errors
    ]
