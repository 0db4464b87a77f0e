"""Resolution of a user-entered ID to a run, ticket, session or turn."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from watchbill.catalog.generation import Generation
from watchbill.core.model.session import Session
from watchbill.errors import RequestError
from watchbill.ledger.reader import IdMatch, LedgerReader
from watchbill.ledger.ticket_sessions import find_latest_session_id

ItemT = TypeVar("ItemT")
_MAX_CANDIDATES = 10
_PAGE_SIZE = 500


def split_into_pages(items: list[ItemT]) -> Iterator[list[ItemT]]:
    """Split `items` into pages of `_PAGE_SIZE` for batched queries.

    One query per item is slow, and a single query has a limit on its parameters.
    """
    return (items[start : start + _PAGE_SIZE] for start in range(0, len(items), _PAGE_SIZE))


def resolve_reference(records: LedgerReader, reference: str, kind: str | None = None) -> IdMatch:
    """Resolve `reference`, which is an ID, a unique prefix or RUN/TASK, in `records`.

    Matches of `kind` take precedence.
    """
    if not isinstance(reference, str):
        raise RequestError(
            "BAD_REQUEST",
            f"an id must be a string, not {type(reference).__name__}; pass the run's or ticket's `.id`",
        )
    reference = _sanitize_reference(reference)
    run_id, slash, task_id = reference.partition("/")
    if slash:
        run_id = resolve_reference(records, run_id, "run").id
        if match := records.find_ticket_by_task(run_id, task_id):
            return match
        raise RequestError(
            "NOT_FOUND", f"run {run_id} has no task {task_id!r}; `watchbill status {run_id}` lists the tasks"
        )
    if kind == "run" and records.get_run_state(reference):
        return IdMatch("run", reference, reference)
    prefix, dot, number = reference.lower().partition(".")
    matches = records.find_ids_by_prefix(prefix, _MAX_CANDIDATES + 1) if prefix else []
    if dot and number.startswith("q"):
        question_tickets = [
            candidate
            for candidate in matches
            if candidate.kind == "ticket"
            and records.list_journal_entries(candidate.run, subjects=[f"{candidate.id}.{number}"])
        ]
        matches = [replace(match, kind="question", id=f"{match.id}.{number}") for match in question_tickets]
    elif dot:
        matches = [
            replace(match, kind="turn", id=turn.id)
            for match in matches
            if match.kind == "ticket"
            for turn in records.list_turns(match.run, match.ticket)
            if str(turn.number) == number
        ]
    matches = [match for match in matches if match.kind == kind] or matches
    if not matches:
        raise RequestError(
            "NOT_FOUND", f"no record has the id {reference!r}; `watchbill status` lists the runs"
        )
    if len(matches) > 1:
        candidate_list = ", ".join(f"{match.kind} {match.id}" for match in matches[:_MAX_CANDIDATES])
        suffix = " and more" if len(matches) > _MAX_CANDIDATES else ""
        raise RequestError(
            "AMBIGUOUS_ID", f"{reference!r} could be {candidate_list}{suffix}; use a longer prefix"
        )
    if matches[0].kind == "session":
        return replace(matches[0], ticket=records.get_session(matches[0].run, matches[0].id).last_ticket)
    return matches[0]


def find_run(records: LedgerReader, reference: str) -> str:
    """Return the ID of the run in `records` that contains the record named by `reference`.

    For a RUN argument, use `find_named_run`.
    """
    return resolve_reference(records, reference, "run").run


def find_named_run(records: LedgerReader, reference: str, *, accepts_workers: bool = False) -> str:
    """Return the ID of the run that `reference` names in `records`. Raise NOT_A_RUN if `reference` names a
    part of a run.

    The lead of a mission or chat resolves to its run. With `accepts_workers`, so does any session of a
    mission.
    """
    match = resolve_reference(records, reference, "run")
    if match.kind == "run":
        return match.run
    run = records.get_run(match.run)
    is_mission = run.kind == "mission"
    if match.kind == "session" and (match.id == run.lead or (is_mission and accepts_workers)):
        return run.id
    if match.kind == "ticket" and is_mission and match.ticket == 0:
        return run.id
    raise RequestError(
        "NOT_A_RUN",
        f"{reference!r} is a {match.kind} of run {run.id}, but the command requires a run id; "
        f"pass {run.id} to select the whole run",
    )


def find_viewed_run(records: LedgerReader, reference: str) -> str:
    """Resolve `reference` in `records` like `find_named_run`, but also accept the ticket of a message to the
    run's lead.
    """
    match = resolve_reference(records, reference, "run")
    if match.kind == "run":
        return match.run
    if match.kind == "ticket" and (lead := records.get_run(match.run).lead):
        (ticket,) = records.list_tickets(match.run, match.ticket)
        if find_latest_session_id(records, ticket) == lead:
            return match.run
    return find_named_run(records, reference)


def find_run_or_ticket(records: LedgerReader, reference: str, *, accepts_questions: bool = False) -> IdMatch:
    """Resolve `reference` in `records` to a run or ticket, or with `accepts_questions` to a question.
    Otherwise raise NOT_A_TICKET.

    The match's `ticket` is None only if `reference` names a run.
    """
    match = resolve_reference(records, reference)
    if match.kind == "run" or (match.ticket is not None and (accepts_questions or match.kind != "question")):
        return match
    raise RequestError(
        "NOT_A_TICKET",
        f"{match.kind} {match.id} is neither a run nor a ticket; "
        f"pass the run {match.run}, or a ticket that `watchbill status {match.run}` lists",
    )


def find_ticket(records: LedgerReader, reference: str) -> IdMatch:
    match = resolve_reference(records, reference, "ticket")
    if match.ticket is None:
        raise RequestError(
            "NOT_FOUND",
            f"{match.id} is a {match.kind} and not a ticket; "
            f"`watchbill status {match.run}` lists the tickets",
        )
    return match


def find_session(records: LedgerReader, reference: str) -> Session:
    """Return the session that `reference` names in `records`.

    A ticket resolves to its latest session, and a run to its lead session.
    """
    match = resolve_reference(records, reference, "session")
    if match.kind == "session":
        session_id: str | None = match.id
    elif match.ticket is None:
        session_id = records.get_run(match.run).lead
    elif match.kind == "turn":
        session_id = next(
            turn.session for turn in records.list_turns(match.run, match.ticket) if turn.id == match.id
        )
    else:
        session_id = find_latest_session_id(records, records.list_tickets(match.run, match.ticket)[0])
    if session_id is None:
        raise RequestError(
            "NOT_FOUND", f"{match.kind} {match.id} has no session; `watchbill sessions` lists the sessions"
        )
    return records.get_session(match.run, session_id)


def find_generation(records: LedgerReader, reference: str) -> Generation:
    hashes = records.find_generations_by_prefix(_sanitize_reference(reference).lower(), _MAX_CANDIDATES)
    if len(hashes) > 1:
        raise RequestError(
            "AMBIGUOUS_ID",
            f"{reference!r} could be "
            f"{', '.join(generation_hash[:12] for generation_hash in hashes)}; use a longer prefix",
        )
    if generation := hashes and records.get_generation(hashes[0]):
        return generation
    raise RequestError("NOT_FOUND", f"there is no generation {reference!r}; see `watchbill generations list`")


def find_repeated_request(records: LedgerReader, request_hash: str, text: str) -> IdMatch | None:
    """Return the ticket in `records` that was already created for `request_hash`, or None.

    Raise REQUEST_ID_REUSED if `text` differs from the description of the ticket's task.
    """
    match = records.find_ticket_by_request(request_hash)
    if match and records.list_tasks(match.run, match.ticket)[0].description != text:
        raise RequestError(
            "REQUEST_ID_REUSED",
            f"ticket {match.id} has the same request id but different text; choose a new id",
        )
    return match


def _sanitize_reference(reference: str) -> str:
    """Strip `reference` and replace bytes that are not UTF-8, which argv allows but the database rejects."""
    return reference.strip().encode(errors="replace").decode()
