"""Queries that stream the output of turns."""

from collections.abc import Callable

from watchbill.queries.id_resolution import resolve_reference
from watchbill.queries.logs import LogLine, LogReader
from watchbill.runtime.registry import LocalContext, Query, register_handler


class OpenLogs(Query[LogReader], frozen=True):
    """A query for a log reader, positioned at the start, for the run, ticket, session or turn that `id`
    names.
    """

    id: str


@register_handler(OpenLogs)
def open_logs(context: LocalContext, request: OpenLogs) -> LogReader:
    return LogReader(context.home, resolve_reference(context.records, request.id))


class ReadLogs(Query[bool], frozen=True):
    """A query that passes each unread line of `reader` to `on_line`, and returns whether to read again."""

    reader: LogReader
    on_line: Callable[[LogLine], object]
    follows: bool = False
    """Whether to keep reading until the output ends.

    Detecting the end fails if the run's record is corrupt.
    """


@register_handler(ReadLogs)
def read_logs(context: LocalContext, request: ReadLogs) -> bool:
    for line in request.reader.read_new_lines(context.records):
        request.on_line(line)
    return request.follows and not request.reader.is_finished(context.records)
