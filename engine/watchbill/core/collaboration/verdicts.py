"""A reviewer's `verdict` call, and the agents to which it may reassign a ticket."""

from dataclasses import replace

from watchbill.core.collaboration.authorization import Caller, list_allowed_children
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import Ticket, Verdict
from watchbill.errors import RequestError


def record_verdict(caller: Caller, verdict: Verdict) -> None:
    """Store `verdict`, which takes effect when the turn of `caller` completes. A later call replaces it."""
    run_context, review = caller.run_context, caller.ticket
    assert review.parent_seq is not None
    reviewed_ticket = run_context.tickets[review.parent_seq]
    if verdict.action == "accept" and reviewed_ticket.conversation.feedback:
        remediation = "give revise, respawn, reassign or escalate"
        raise RequestError(
            "CANNOT_ACCEPT",
            f"the attempt failed ({reviewed_ticket.conversation.feedback.code}); {remediation}",
        )
    if verdict.action == "reassign":
        assignees = list_assignees(run_context, reviewed_ticket)
        if verdict.assignee not in assignees:
            raise RequestError(
                "NOT_ALLOWED",
                f"`assignee` {verdict.assignee!r} is not allowed; "
                f"choose from: {', '.join(assignees) or 'none'}",
            )
    review.verdict = replace(verdict, reviewer=caller.session.agent)
    run_context.save_ticket(review, "verdict", f"{verdict.action}: {verdict.reason}")


def list_assignees(run_context: RunContext, ticket: Ticket) -> list[str]:
    """Return the agents that the creator of `ticket` could have chosen.

    Agents that can write are excluded if `ticket` shares a worktree.
    """
    if ticket.policy.is_mission_lead:
        return []
    parent = run_context.get_parent(ticket) if ticket.reply_to else None
    session = run_context.get_session(parent) if parent else None
    creator, agents = session.agent if session else run_context.plan.lead, run_context.generation.agents
    candidate_names = (
        list_allowed_children(run_context, creator)
        if creator
        else [agent.id for agent in agents.values() if agent.child]
    )
    shares_worktree = bool(ticket.location and ticket.location.worktree and not ticket.location.merge_target)
    return [
        name
        for name in candidate_names
        if run_context.settings.is_enabled(agents[name])
        and not (shares_worktree and run_context.get_role_config(name, 1).can_write)
    ]
