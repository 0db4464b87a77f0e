"""The tools of a mission's lead."""

from typing import Annotated, Literal

from pydantic import Field

from watchbill.agent_tools import goal_preconditions
from watchbill.agent_tools.registry import Arguments, Name, NonBlankText, ToolContext, register_tool
from watchbill.core.collaboration import mission_policy
from watchbill.core.collaboration.authorization import Caller
from watchbill.core.model.mission import COMPLETE, Goal
from watchbill.errors import RequestError
from watchbill.execution import tool_results
from watchbill.execution.tool_results import Reply
from watchbill.execution.tool_texts import get_advice
from watchbill.parsing.scalar_types import Duration
from watchbill.queries.views import to_datetime, to_document

_MAX_NOTES = 50


class StartGoalArguments(Arguments):
    objective: NonBlankText
    constraints: tuple[NonBlankText, ...] = ()
    milestones: tuple[NonBlankText, ...] = ()
    out_of_scope: tuple[NonBlankText, ...] = ()
    max_rounds: Annotated[int, Field(gt=0)] | None = None
    grounding: tuple[Name, ...] = ()


class UpdateGoalArguments(Arguments):
    action: Literal["pause", "resume", "complete", "block"]
    revision: int
    reason: NonBlankText | None = None


class NoteArguments(Arguments):
    text: NonBlankText


class RemindArguments(NoteArguments):
    after: Duration


class AskUserArguments(Arguments):
    question: NonBlankText
    assumption: NonBlankText


@register_tool("get_goal", Arguments)
async def get_goal(context: ToolContext, arguments: Arguments) -> Reply:
    def read_goal(caller: Caller) -> Reply:
        run_context, mission = caller.run_context, mission_policy.get_mission_for_update(caller.run_context)
        mission.goal_was_read = True
        return {
            "request": run_context.get_task(caller.ticket).description,
            "goal": mission.goal and to_document(mission.goal),
            "round": mission.rounds,
            "maxRounds": mission.max_rounds,
            "openTickets": [
                {"ticket": ticket.id, "session": ticket.conversation.session_id, "state": ticket.state}
                for ticket in run_context.optional_tickets.values()
            ],
            "openQuestions": [question.text for question in mission.questions.values()],
        }

    document = await context.execute_action(read_goal)
    with context.open_snapshot() as records:
        entries = [
            entry
            for _, entry in records.list_journal_entries(context.run_id, kind="mission")
            if entry.event in ("note", "assumption", "answer")
        ]
    return document | {"notes": [f"{entry.event}: {entry.detail}" for entry in entries[-_MAX_NOTES:]]}


@register_tool("start_goal", StartGoalArguments)
async def start_goal(context: ToolContext, arguments: StartGoalArguments) -> Reply:
    goal = Goal(
        context.run_id,
        arguments.objective,
        arguments.constraints,
        arguments.milestones,
        arguments.out_of_scope,
    )
    precondition_error = await goal_preconditions.find_precondition_error(context, arguments.grounding)
    await context.execute_action(
        lambda caller: mission_policy.start_goal(caller, goal, arguments.max_rounds, precondition_error)
    )
    return {"status": "armed", "revision": goal.revision, "next": get_advice("goal_started")}


@register_tool("update_goal", UpdateGoalArguments)
async def update_goal(context: ToolContext, arguments: UpdateGoalArguments) -> Reply:
    check_ticket = await context.execute_action(
        lambda caller: mission_policy.update_goal(
            caller, arguments.action, arguments.revision, arguments.reason
        )
    )
    if check_ticket and not await context.receive_messages(
        lambda message: message.tickets == (check_ticket.seq,), wait=True
    ):
        return {"status": "pending", "next": get_advice("checks_run")}
    mission = context.caller.run_context.run.mission
    assert mission and mission.goal
    if check_ticket and mission.goal.state is not COMPLETE:
        with context.open_snapshot() as records:
            result = tool_results.build_ticket_result(records, context.run_id, check_ticket.seq)
        reason = result.get("reason", "new work was begun meanwhile")
        raise RequestError(
            "CHECK_FAILED", f"the goal is not complete: {reason}; have that put right, then complete it"
        )
    return {"status": mission.goal.state, "revision": mission.goal.revision}


@register_tool("note", NoteArguments)
async def record_note(context: ToolContext, arguments: NoteArguments) -> Reply:
    context.is_logged = True  # The note itself is the entry.
    await context.execute_action(
        lambda caller: mission_policy.log_mission_event(caller.run_context, "note", arguments.text)
    )
    return {"status": "noted"}


@register_tool("remind", RemindArguments)
async def set_reminder(context: ToolContext, arguments: RemindArguments) -> Reply:
    fire_time = await context.execute_action(
        lambda caller: mission_policy.add_reminder(caller, arguments.after, arguments.text)
    )
    return {"status": "set", "at": to_datetime(fire_time).isoformat()}


@register_tool("ask_user", AskUserArguments)
async def ask_user(context: ToolContext, arguments: AskUserArguments) -> Reply:
    question_id = await context.execute_action(
        lambda caller: mission_policy.ask_user(caller, arguments.question, arguments.assumption)
    )
    return {"status": "asked", "question": question_id, "next": get_advice("person_asked")}
