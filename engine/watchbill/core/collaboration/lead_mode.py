"""Lead mode: a persistent setting, which only an operator can change, that makes a session a dispatcher."""

from dataclasses import replace

from watchbill.core.collaboration import delegation, message_delivery, messaging
from watchbill.core.collaboration.authorization import Caller, list_allowed_children
from watchbill.core.model.group import LeadMode
from watchbill.core.model.message import MailboxAddress
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.session import Session
from watchbill.core.model.ticket import Assignment, Provenance, Ticket, TicketKind, WorkLocation
from watchbill.core.pipeline import session_lifecycle, worktree_setup
from watchbill.errors import RequestError


def set_lead_mode(run_context: RunContext, session_id: str, *, on: bool) -> None:
    """Enable lead mode for `session_id` if `on` is set, and otherwise disable it.

    Disabling stops wake-ups immediately and keeps the watches and the digest.
    """
    session = messaging.get_open_session(run_context, session_id)
    if on and (session.depth > 0 or not session.is_persistent):
        raise RequestError(
            "NOT_A_ROOT",
            f"session {session_id} is not the root session of a chat or mission; "
            f"create a root session with `watchbill sessions new`",
        )
    _save_lead_mode(
        run_context, replace(_get_lead_mode(run_context, session), on=on), "lead on" if on else "lead off"
    )
    message_delivery.schedule_delivery(run_context, session.id)


def reset_lead_mode(run_context: RunContext, session_id: str) -> None:
    """Delete the lead mode, digest and watch messages of `session_id` without reading the old record, which
    may be corrupt.
    """
    run_context.engine_state.lead_modes.pop(session_id, None)
    run_context.engine_state.corrupt_lead_mode_ids.discard(session_id)
    run_context.changes.shared[LeadMode, session_id] = None
    run_context.changes.cleared_digests.append(MailboxAddress(run_context.run.id, session_id))
    for message in [
        unread_message
        for unread_message in message_delivery.list_unread_messages(run_context, session_id)
        if unread_message.is_from_watch
    ]:
        message_delivery.remove_unread_message(run_context, message)
    run_context.changes.append_journal(run_context.run.id, "session", session_id, "lead reset", "idle")


def set_watch(run_context: RunContext, session_id: str, target: MailboxAddress, *, watching: bool) -> None:
    session = messaging.get_open_session(run_context, session_id)
    mode = _get_lead_mode(run_context, session)
    other_targets = tuple(address for address in mode.watching if address != target)
    if watching:
        if session.address in _collect_watched_sessions(run_context, target):
            raise RequestError(
                "NOT_ALLOWED",
                f"session {session_id} cannot watch {target.mailbox_id}, since the watches would "
                f"form a cycle; specify another session",
            )
        _require_watch_capacity(run_context, len(other_targets))
    _save_lead_mode(
        run_context,
        replace(mode, watching=(*other_targets, target) if watching else other_targets),
        "watch" if watching else "unwatch",
    )


def validate_new_session(caller: Caller, agent: str | None, *, watched: bool, prompted: bool) -> Assignment:
    """Validate the request of `caller` to create a session for `agent`, and return the assignment.

    `watched` requires capacity for another watch, and `prompted` for another child ticket. The checks are
    those of `create_session`, so a request can be rejected before a worktree is created.
    """
    run_context = caller.run_context
    default = run_context.settings.lead.default_agent
    allowed_agents = [
        name
        for name in (default, *list_allowed_children(run_context, caller.session.agent))
        if name in run_context.generation.agents
    ]
    if (agent := agent or default) not in allowed_agents:
        raise RequestError(
            "NOT_ALLOWED",
            f"you may not start {agent!r}; choose one of {', '.join(dict.fromkeys(allowed_agents))}",
        )
    if not run_context.settings.worker_models:
        raise RequestError(
            "SPAWNING_FORBIDDEN",
            "workerModels is empty, so no worker may be started; ask the operator to add a model",
        )
    if watched:
        _require_watch_capacity(run_context, len(_get_lead_mode(run_context, caller.session).watching))
    delegation.require_capacity(caller, int(prompted))
    return session_lifecycle.resolve_assignment(run_context, Assignment(agent))


def create_session(
    caller: Caller,
    agent: str | None,
    work_location: WorkLocation,
    title: str | None,
    prompt: str | None,
    *,
    watched: bool,
) -> tuple[Session, Ticket | None]:
    run_context = caller.run_context
    assignment = validate_new_session(caller, agent, watched=watched, prompted=bool(prompt))
    session = session_lifecycle.create_session(
        run_context, assignment, 1, work_location, caller.session.id, is_persistent=True
    )
    session.title = title
    if work_location.session_worktree and work_location.session_worktree.setup_command:
        worktree_setup.mark_worktree_stale(run_context, work_location.worktree_key)
    if watched:
        set_watch(run_context, caller.session.id, session.address, watching=True)
    return session, messaging.create_message_ticket(
        run_context, session, prompt, Provenance(TicketKind.MESSAGE)
    ) if prompt else None


def _collect_watched_sessions(run_context: RunContext, start: MailboxAddress) -> set[MailboxAddress]:
    """Return `start` and every session that it watches transitively.

    Sessions in a watch cycle would wake each other indefinitely.
    """
    visited, unvisited = set[MailboxAddress](), [start]
    while unvisited:
        if (address := unvisited.pop()) not in visited:
            visited.add(address)
            unvisited += (
                mode.watching if (mode := run_context.engine_state.lead_modes.get(address.mailbox_id)) else ()
            )
    return visited


def _get_lead_mode(run_context: RunContext, session: Session) -> LeadMode:
    if session.id in run_context.engine_state.corrupt_lead_mode_ids:
        raise RequestError(
            "DAMAGED_RECORD",
            f"the lead mode record of session {session.id} is corrupt; "
            f"run `watchbill lead reset {session.id}`",
        )
    return run_context.engine_state.lead_modes.get(session.id) or LeadMode(session.address)


def _require_watch_capacity(run_context: RunContext, watch_count: int) -> None:
    if watch_count >= (limit := run_context.settings.lead.max_watched_sessions):
        raise RequestError(
            "TOO_MANY_WATCHES", f"the limit of {limit} watched sessions is reached; unwatch a session first"
        )


def _save_lead_mode(run_context: RunContext, mode: LeadMode, event: str) -> None:
    session_id = mode.session.mailbox_id
    run_context.engine_state.lead_modes[session_id] = run_context.changes.shared[LeadMode, session_id] = mode
    run_context.save_session(run_context.sessions[session_id], event)
