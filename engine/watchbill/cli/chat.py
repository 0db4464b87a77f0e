"""Line-based terminal chat with a session."""

import asyncio
import io
import sys
import threading

from watchbill.cli.output import is_interactive, print_json, print_stderr, print_stdout
from watchbill.client.daemon_client import DaemonClient
from watchbill.core.model.outcome import TRANSIENT_FAILURES
from watchbill.core.model.ticket import FAILED, STUCK
from watchbill.formatting import format_state
from watchbill.queries.journal_queries import GetJournalEnd, ReadJournal
from watchbill.queries.log_queries import OpenLogs, ReadLogs
from watchbill.queries.logs import LogLine
from watchbill.queries.session_queries import FindSession
from watchbill.queries.views import to_document

_POLL_INTERVAL_SECONDS = 0.1


async def run_chat(client: DaemonClient, session_reference: str, *, as_json: bool) -> None:
    """Send each line of stdin through `client` to the session that `session_reference` names, and print the
    session's output.

    At a terminal a line is sent immediately. From a pipe, a line is sent once the previous line is processed.
    `as_json` reserves stdout for JSON, and prints the session's output on stderr.
    """
    session, cursor = client.execute(FindSession(session_reference)), client.execute(GetJournalEnd())
    log_reader = client.execute(OpenLogs(session.id))
    client.execute(ReadLogs(log_reader, lambda _: None))  # Skips the output of earlier turns.
    print_stderr(
        f"Session {session.id} with {session.agent}. Ctrl-D exits; "
        f"`watchbill chat --session {session.id}` reopens it."
    )

    def print_line(line: LogLine) -> None:
        (print_stderr if as_json or line.stream != "stdout" else print_stdout)(line.text)

    def print_updates() -> None:
        nonlocal cursor
        client.execute(ReadLogs(log_reader, print_line))
        for seq, entry in client.execute(ReadJournal(session.run, cursor)):
            cursor = seq
            is_back_off = (
                entry.event == "requeue" and (entry.detail or "").partition(":")[0] in TRANSIENT_FAILURES
            )
            is_waiting = is_back_off or entry.event in ("pause", "hold")
            if entry.detail and (is_waiting or entry.state in (FAILED, *STUCK)):
                print_stderr(
                    f"{entry.kind.capitalize()} {entry.subject} {format_state(entry.state)}: {entry.detail}"
                )

    input_queue = _start_stdin_reader()
    while True:
        print_updates()
        try:
            text = await asyncio.wait_for(input_queue.get(), _POLL_INTERVAL_SECONDS)
        except TimeoutError:
            await client.ensure_engine_for_run(session.run)
            continue
        if text is None:
            break
        if text.strip():
            await client.send(session.id, text)
            if not is_interactive():
                await client.wait_until_quiescent(session.run, lambda _: print_updates())
    if as_json:
        print_json({"session": session.id, **to_document(await client.status(session.run))})


def _start_stdin_reader() -> asyncio.Queue[str | None]:
    input_queue, loop = asyncio.Queue[str | None](), asyncio.get_running_loop()

    def read_lines() -> None:
        # Unbuffered, since a thread that holds the lock of a buffered stdin aborts the interpreter at exit.
        for line in io.FileIO(sys.stdin.fileno(), closefd=False):
            loop.call_soon_threadsafe(input_queue.put_nowait, line.decode(errors="replace").rstrip("\r\n"))
        loop.call_soon_threadsafe(input_queue.put_nowait, None)

    threading.Thread(target=read_lines, daemon=True).start()
    return input_queue
