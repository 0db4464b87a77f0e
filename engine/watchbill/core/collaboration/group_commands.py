"""Commands on groups, each of which is a lead session and its members.

`caller` is the calling agent, or None for an operator.
"""

from collections.abc import Sequence
from dataclasses import replace

from watchbill.core.collaboration import delegation, message_delivery, messaging
from watchbill.core.collaboration.authorization import Caller
from watchbill.core.model.digests import compute_digest
from watchbill.core.model.engine_state import EngineState
from watchbill.core.model.group import MAX_GROUP_MEMBERS, Group
from watchbill.core.model.message import MailboxAddress
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import Assignment, Provenance, Ticket, TicketKind
from watchbill.core.pipeline import session_lifecycle, work_locations
from watchbill.errors import RequestError


def find_group(engine_state: EngineState, name: str, caller: Caller | None) -> Group:
    matches = [
        candidate for candidate in engine_state.groups.values() if name in (candidate.name, candidate.id)
    ]
    matches = [
        candidate for candidate in matches if caller and candidate.lead == caller.session.address
    ] or matches
    if len(matches) > 1 and not caller:  # Each session that uses a group of watchbill.yaml has its own.
        raise RequestError(
            "AMBIGUOUS_ID",
            f"{name!r} could be {', '.join(candidate.id for candidate in matches)}; give the id",
        )
    group = matches[0] if matches else None
    if group is None:
        known_names = ", ".join(
            candidate.name
            for candidate in engine_state.groups.values()
            if not caller or candidate.lead == caller.session.address
        )
        raise RequestError(
            "NOT_FOUND", f"there is no group {name!r}; the groups are: {known_names or 'none'}"
        )
    if caller and group.lead != caller.session.address:
        raise RequestError(
            "NOT_ALLOWED",
            f"only the lead of {name!r}, or an operator, may use or change the group; "
            f"ask the lead or an operator",
        )
    return group


def create_group(
    engine_state: EngineState, name: str, lead: MailboxAddress, members: Sequence[MailboxAddress]
) -> Group:
    _validate_name(engine_state, name)
    _validate_sessions(engine_state, lead, members)
    return _save_group(
        engine_state,
        Group(compute_digest(name, engine_state.changes.now), name, lead, tuple(members)),
        "create",
    )


def create_declared_group(run_context: RunContext, name: str, lead: MailboxAddress) -> Group:
    """Create the group `name` that watchbill.yaml declares, led by `lead`, with a new session for each
    member.

    Called on the group's first use.
    """
    agents = run_context.settings.groups[name].members
    if unknown_agents := [agent for agent in agents if agent not in run_context.generation.agents]:
        raise RequestError(
            "NOT_FOUND",
            f"the generation of session {lead.mailbox_id} has no agent {unknown_agents[0]!r}; "
            f"use a new session",
        )
    assignments = [session_lifecycle.resolve_assignment(run_context, Assignment(agent)) for agent in agents]
    root = run_context.sessions[lead.mailbox_id]
    members = [
        session_lifecycle.create_session(run_context, assignment, 1, None, root.id, is_persistent=True)
        for assignment in assignments
    ]
    for member in members:
        member.work_location = work_locations.choose_task_location(
            run_context,
            message_delivery.build_session_task(run_context, member, "", ""),
            member.id,
            root.work_location,
        )
    group = Group(compute_digest(name, lead), name, lead, tuple(member.address for member in members))
    return _save_group(run_context.engine_state, group, "create")


def rename_group(engine_state: EngineState, name: str, new_name: str, caller: Caller | None) -> Group:
    group = find_group(engine_state, name, caller)
    _validate_name(engine_state, new_name)
    return _save_group(engine_state, replace(group, name=new_name), "rename")


def replace_members(
    engine_state: EngineState, name: str, members: Sequence[MailboxAddress], caller: Caller | None
) -> Group:
    group = find_group(engine_state, name, caller)
    _validate_sessions(engine_state, group.lead, members)
    if caller and not caller.is_in_lead_mode and not set(members) <= set(group.members):
        raise RequestError(
            "NOT_ALLOWED",
            f"only an operator or a session in lead mode may add members to {name!r}; "
            f"ask the operator to add them",
        )
    _require_no_open_tickets(
        engine_state, group, [member for member in group.members if member not in members]
    )
    return _save_group(engine_state, replace(group, members=tuple(members)), "members")


def dissolve_group(engine_state: EngineState, name: str, caller: Caller | None) -> Group:
    group = find_group(engine_state, name, caller)
    _require_no_open_tickets(engine_state, group, group.members)
    engine_state.delete_group(group)
    engine_state.changes.append_journal(
        group.lead.run, "group", group.id, "dissolve", "dissolved", group.name
    )
    return group


def dispatch_to_member(
    engine_state: EngineState,
    name: str,
    member: str,
    text: str,
    request_hash: str | None,
    caller: Caller | None,
) -> Ticket:
    """Create and return a ticket that sends `text` to `member` of the group `name` on behalf of `caller`.

    `member` is a session id prefix or an unambiguous agent id. If an open ticket has `request_hash`, which
    defaults to a digest of the group, member and text, return that ticket instead.
    """
    group = find_group(engine_state, name, caller)
    sessions_by_address = {
        address: engine_state.activate_run(address.run).sessions.get(address.mailbox_id)
        for address in group.members
    }
    matches = [
        member_address
        for member_address, session in sessions_by_address.items()
        if member_address.mailbox_id.startswith(member) or (session and session.agent == member)
    ]
    if len(matches) != 1:
        member_list = ", ".join(
            f"{member_address.mailbox_id} ({member_session.agent if member_session else 'closed'})"
            for member_address, member_session in sessions_by_address.items()
        )
        raise RequestError(
            "NOT_A_MEMBER",
            f"{member!r} does not match exactly one member of {group.name!r}; choose from {member_list}",
        )
    run_context = engine_state.activate_run(matches[0].run)
    session = messaging.get_open_session(run_context, matches[0].mailbox_id)
    request_hash = request_hash or compute_digest(group.id, session.id, text)  # Deduplicates open dispatches.
    if existing_ticket := run_context.find_open_ticket(request_hash):
        return existing_ticket
    if caller:
        delegation.require_capacity(caller, 0)
    messaging.require_work_location(run_context, session)
    # A run's lead need not wait: its worktree persists, and its goal cannot complete while this ticket is
    # open.
    merging_ancestor = (
        None
        if session.owner == run_context.run.lead
        else work_locations.find_merging_ancestor(run_context, session)
    )
    parent = merging_ancestor.seq if merging_ancestor else None
    provenance = Provenance(
        TicketKind.DISPATCH, parent, group.lead, session.depth, request_hash, group_id=group.id
    )
    return messaging.create_message_ticket(run_context, session, text, provenance)


def _validate_name(engine_state: EngineState, name: str) -> None:
    if not name.strip() or len(name) > 64 or not name.isprintable():
        raise RequestError(
            "BAD_NAME", f"group name {name!r} is not 1 to 64 printable characters; choose another name"
        )
    if any(group.name == name for group in engine_state.groups.values()):
        raise RequestError("GROUP_EXISTS", f"there is a group {name!r} already; choose another name")


def _validate_sessions(
    engine_state: EngineState, lead: MailboxAddress, members: Sequence[MailboxAddress]
) -> None:
    if not 1 <= len(members) <= MAX_GROUP_MEMBERS or len(set(members)) < len(members) or lead in members:
        raise RequestError(
            "BAD_MEMBERS",
            f"`members` is invalid; specify 1 to {MAX_GROUP_MEMBERS} distinct sessions, excluding the lead",
        )
    for member in members:
        if (run := engine_state.activate_run(member.run).run).mission and run.lead == member.mailbox_id:
            remediation = "therefore cannot be a group member; specify another session"
            raise RequestError(
                "BAD_MEMBERS", f"session {member.mailbox_id} leads a mission, and {remediation}"
            )
        session = messaging.get_open_session(engine_state.activate_run(member.run), member.mailbox_id)
        if session.owner != lead.mailbox_id and work_locations.is_in_child_worktree(session):
            description = f"session {member.mailbox_id} works for {session.owner}"
            raise RequestError(
                "BAD_MEMBERS", f"{description}, which would not wait for a dispatch; specify another session"
            )
    for address in (lead, *members):
        if not messaging.get_open_session(
            engine_state.activate_run(address.run), address.mailbox_id
        ).is_persistent:
            remediation = "use a persistent session from `watchbill sessions new` or create_session"
            raise RequestError(
                "BAD_MEMBERS", f"session {address.mailbox_id} ends with its ticket; {remediation}"
            )


def _require_no_open_tickets(
    engine_state: EngineState, group: Group, members: Sequence[MailboxAddress]
) -> None:
    open_tickets = [
        f"{ticket.id} ({ticket.state})"
        for member in members
        if (run_context := engine_state.try_activate_run(member.run))
        for ticket in run_context.optional_tickets.values()
        if ticket.provenance
        and ticket.provenance.group_id == group.id
        and ticket.conversation.session_id == member.mailbox_id
    ]
    if open_tickets:
        raise RequestError(
            "TICKETS_OPEN",
            f"tickets {', '.join(open_tickets)} are unfinished; wait for them or resolve them",
        )


def _save_group(engine_state: EngineState, group: Group, event: str) -> Group:
    engine_state.groups[group.id] = engine_state.changes.shared[Group, group.id] = group
    engine_state.changes.append_journal(group.lead.run, "group", group.id, event, "open", group.name)
    return group
