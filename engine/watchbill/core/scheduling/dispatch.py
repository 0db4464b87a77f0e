"""Selecting the tickets whose next step can start, and launching their turns."""

from collections.abc import Callable
from functools import partial

from watchbill.core.model import usage_accounting
from watchbill.core.model.agent_slots import WaiterKind
from watchbill.core.model.change_set import LaunchTurn
from watchbill.core.model.ready_queue import BlockingResource, QueueClass, is_resource, is_slot_request
from watchbill.core.model.resource_pool import Resource
from watchbill.core.model.run import RunState
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.session import IDLE, Session
from watchbill.core.model.state_machine import Reason
from watchbill.core.model.ticket import READY, Assignment, PipelineStep, Ticket
from watchbill.core.model.turn import Turn
from watchbill.core.pipeline import (
    check_lock,
    check_plan,
    expansion,
    review,
    steps,
    typed_outputs,
    watchdog,
    work_locations,
)
from watchbill.core.pipeline.step_event import StepOutcome
from watchbill.core.pipeline.step_table import apply_outcome
from watchbill.core.scheduling import (
    agent_admission,
    budget,
    daily_cost,
    fallback,
    landing_gates,
    revision_gates,
    worker_routing,
)
from watchbill.errors import RequestError

_BUSY_REASONS = {
    "directory": landing_gates.DIRECTORY_BUSY,
    "checks": Reason(
        "CHECKS_BUSY", "checks that may use a fixed port run one at a time; `$WATCHBILL_PORT` avoids that"
    ),
}

_CHAT_ROOT_PRIORITY = -(2**62)

AgentTurnHook = Callable[[RunContext, Turn, Ticket, Session], None]


def start_ready_steps(run_context: RunContext, prepare_agent_turn: AgentTurnHook) -> None:
    """Start the next step of every unblocked ticket in `run_context`, calling `prepare_agent_turn` before
    each agent turn is launched.
    """
    is_available = partial(_is_resource_available, run_context)
    while True:
        is_paused = run_context.run.state is RunState.PAUSED
        max_queue_class = QueueClass.FINISHING if is_paused else _get_max_queue_class(run_context)
        if not (ticket := run_context.ready_queue.dequeue(max_queue_class, is_available)):
            break
        _start_step(run_context, ticket, prepare_agent_turn)
    agent_admission.update_waiters(run_context, max_queue_class)


def can_start_step(run_context: RunContext) -> bool:
    """Return whether a step of `run_context` can start now, or after a pause expires or another run releases
    a resource.
    """

    def can_become_available(resource: BlockingResource) -> bool:
        if is_slot_request(resource):
            return True
        if not is_resource(resource):
            return _is_resource_available(run_context, resource)
        holders = run_context.engine_state.resources.list_holders(resource)
        return resource[0] != "directory" or all(run_id != run_context.run.id for run_id, _ in holders)

    return bool(run_context.merge_index.queues) or run_context.ready_queue.has_next(
        _get_max_queue_class(run_context), can_become_available
    )


def _get_max_queue_class(run_context: RunContext) -> QueueClass:
    has_free_slot = run_context.engine_state.resources.is_available(run_context.slot_resource)
    return QueueClass.NEEDS_SLOT if has_free_slot else QueueClass.NEEDS_NO_SLOT


def _is_resource_available(run_context: RunContext, resource: BlockingResource) -> bool:
    if is_resource(resource):
        is_exclusive = _is_exclusive(run_context, resource)
        return run_context.engine_state.resources.is_available(resource, is_exclusive=is_exclusive)
    if is_slot_request(resource):
        return run_context.engine_state.agent_slots.can_acquire(run_context.run.id, resource)
    kind, name = resource
    if kind == "daily cost":
        return not run_context.engine_state.spending.is_limit_reached
    if kind == "backlog":
        return agent_admission.is_backlog_empty(run_context, name)
    if kind == "credential":
        return name not in run_context.run.auth_failures
    if kind == "function":
        return name in run_context.engine_state.functions
    if kind == "revision":
        return revision_gates.is_gate_open(run_context)
    if kind in landing_gates.GATE_KINDS:
        return landing_gates.is_gate_open(run_context, resource)
    session = run_context.sessions.get(name)
    return session is None or (session.state is IDLE and (kind == "attachment" or session.ticket is None))


def _is_exclusive(run_context: RunContext, resource: Resource) -> bool:
    return resource[0] == "checks" and run_context.run.has_serial_checks


def _start_step(run_context: RunContext, ticket: Ticket, prepare_agent_turn: AgentTurnHook) -> None:
    task = run_context.get_task(ticket)
    if run_context.run.revision and revision_gates.withhold_ticket(run_context, ticket, _block_ticket):
        return
    apply_outcome(run_context, ticket, StepOutcome.DISPATCHED)
    step, event = steps.select_step(run_context, ticket)
    spec, assignment = steps.STEP_SPECS[step], None
    if spec.executor == "operator":
        _request_approval(run_context, ticket)
        return
    if step is PipelineStep.EXPAND and not expansion.reads_outputs(run_context, ticket):
        expansion.expand_ticket(run_context, ticket)
        return
    if ticket.rework and step is PipelineStep.WORK and revision_gates.reuse_earlier_work(run_context, ticket):
        return
    if step is PipelineStep.WORK and task.kind == "agent":
        try:
            budget.require_task_budget(run_context, ticket)
            assignment = fallback.select_assignment(run_context, ticket)
        except RequestError as error:
            message = f"{error.message}; then resolve it with `resume`"
            run_context.transition_ticket(ticket, "escalate", Reason(error.code, message))
            return
    if blocker := _find_blocking_resource(run_context, ticket, assignment) or _acquire_resources(
        run_context, ticket, step
    ):
        _block_ticket(run_context, ticket, *blocker)
        return
    if ticket.location and landing_gates.withhold_step(run_context, ticket, step, _block_ticket):
        return
    step_detail = check_plan.get_current_check(run_context, ticket).name if spec.runs_checks else None
    if spec.executor == "reviewer":
        step_detail = task.reviewer or task.default_reviewer
    reason = None if step is PipelineStep.WORK else Reason(step.name, step_detail or "in progress")
    run_context.transition_ticket(ticket, event, reason)
    if spec.executor == "reviewer":
        review.request_review(run_context, ticket)
    else:
        _launch_turn(run_context, ticket, step, assignment, prepare_agent_turn)


def _request_approval(run_context: RunContext, ticket: Ticket) -> None:
    task = run_context.get_task(ticket)
    message = f"{task.title}: requires an operator's approval"
    source_seqs = run_context.dependencies.get_dependency_seqs(ticket).values()
    if sources := [run_context.tasks[seq] for seq in source_seqs if seq in run_context.tasks]:
        message += f"; `watchbill logs {ticket.run}/{sources[-1].id}` shows what came before"
    run_context.transition_ticket(ticket, "escalate", Reason("APPROVAL", message))


def _find_blocking_resource(
    run_context: RunContext, ticket: Ticket, assignment: Assignment | None
) -> tuple[BlockingResource, Reason] | None:
    task, session, engine_state = (
        run_context.get_task(ticket),
        run_context.get_session(ticket),
        run_context.engine_state,
    )
    if session and session.ticket not in (None, ticket.seq):
        return ("session", session.id), Reason("SESSION_BUSY", f"session {session.id} has earlier work")
    if session and session.state is not IDLE:
        remediation = f"`watchbill attach {session.id} --release` detaches it"
        return ("attachment", session.id), Reason(
            "ATTACHED", f"an operator is attached to its session; {remediation}"
        )
    if assignment:
        return agent_admission.find_blocker(run_context, ticket, assignment)
    if task.kind == "agent" and ticket.step is PipelineStep.WORKTREE and ticket.state is READY:
        return agent_admission.find_backlog(run_context, ticket)
    if ticket.step is PipelineStep.WORK and task.kind == "call" and task.target not in engine_state.functions:
        remediation = f"start an Engine on this home with functions={{{task.target!r}: ...}}"
        message = f"{task.target} is not registered; {remediation}"
        return ("function", task.target), Reason("FUNCTION_MISSING", message)
    return None


def _acquire_resources(
    run_context: RunContext, ticket: Ticket, step: PipelineStep
) -> tuple[Resource, Reason] | None:
    """Acquire all resources that `ticket` needs for `step` and return None.

    If a resource is unavailable, acquire none, and return that resource with the reason for blocking.
    """
    resources: list[Resource] = []
    directory = steps.get_required_lock(run_context, ticket)
    if directory and directory != ticket.locked_directory:
        resources.append(("directory", directory))
    if steps.STEP_SPECS[step].runs_checks and ticket.seq not in run_context.check_turns:
        resources.append(("checks", work_locations.get_worker_label(run_context, ticket) or ""))
    if not resources:
        return None
    requests = {resource: _is_exclusive(run_context, resource) for resource in resources}
    if unavailable := run_context.engine_state.resources.try_acquire((ticket.run, ticket.seq), requests):
        return unavailable, _BUSY_REASONS[unavailable[0]]
    ticket.locked_directory = directory or ticket.locked_directory
    return None


def _block_ticket(
    run_context: RunContext, ticket: Ticket, resource: BlockingResource, reason: Reason
) -> None:
    """Enqueue `ticket` as blocked by `resource` with `reason`, and release the ticket's directory lock so
    that no two tickets can deadlock.
    """
    if ticket.locked_directory and resource[0] not in (
        "checks",
        "audit",
    ):  # No holder of the check lock waits for a directory.
        run_context.release_lock(ticket)
    if (
        is_slot_request(resource)
        and agent_admission.get_waiter_kind(run_context, ticket) is WaiterKind.CHAT_ROOT
    ):
        run_context.ready_queue.enqueue(ticket, QueueClass.NEEDS_NO_SLOT, _CHAT_ROOT_PRIORITY, resource)
    else:
        run_context.enqueue_ticket(ticket, blocked_by=resource)
    if is_resource(resource):
        is_exclusive = _is_exclusive(run_context, resource)
        run_context.engine_state.resources.add_waiter(resource, ticket.run, is_exclusive=is_exclusive)
    if ticket.reason != reason:
        ticket.reason, ticket.is_blocked = reason, True
        run_context.save_ticket(ticket, "hold", reason)
    if resource[0] == "daily cost":
        daily_cost.enforce_limit(run_context)


def _launch_turn(
    run_context: RunContext,
    ticket: Ticket,
    step: PipelineStep,
    assignment: Assignment | None,
    prepare_agent_turn: AgentTurnHook,
) -> None:
    ticket.turn_count += 1
    run = run_context.run
    turn = Turn(
        run.id, ticket.seq, ticket.turn_count, ticket.last_turn_id, "chore", run_context.changes.now, step
    )
    spec = steps.STEP_SPECS[step]
    if spec.executor == "task":
        task_kind = run_context.get_task(ticket).kind
        assert task_kind != "graph"
        turn.kind = task_kind
        if task_kind != "agent" and run.used_position != run.last_position:
            run.used_position = run.last_position
            run_context.save_run()
    elif spec.executor == "shell":
        turn.kind, turn.check_index = "shell", ticket.pipeline.check_index if spec.runs_checks else None
    if assignment:
        session = _start_session(run_context, ticket, assignment)
        turn.session, turn.resumed = session.id, session.launched
        usage_accounting.record_turn_start(run_context, turn, session)
        turn.follows_respawn = session.respawn_count > 0 and not session.launched
        turn.backend_type = run_context.plan.backends[session.backend].type
        turn.read_only = ticket.policy.is_mission_lead and not (run.mission and run.mission.goal)
        prepare_agent_turn(run_context, turn, ticket, session)
        if ticket.conversation.claim and ticket.conversation.claim.kind == "blocked":
            ticket.conversation.claim = None
        if not run.has_model_turns and turn.backend_type != "command":
            run.has_model_turns = True
            run_context.save_run()
    elif turn.kind == "run" and ticket.merge and work_locations.is_run_worktree_command(run_context, ticket):
        ticket.merge.has_uncommitted_changes = True
    if ticket.output_state:
        typed_outputs.discard_stale_output(ticket, turn)
    if turn.kind != "call":
        worker_routing.route_turn(run_context, ticket, turn)
    if turn.check_index is not None:
        turn.check_name = check_plan.get_current_check(run_context, ticket).name
        check_lock.acquire_lock(run_context, turn)
    run_context.turns[turn.id] = turn
    run_context.changes.turns[turn] = None
    run_context.changes.effects.append(LaunchTurn(turn))
    watchdog.arm_timer(run_context, ticket, turn)
    worker_routing.arm_reservation_timer(run_context, ticket, turn)
    # A paused run still launches the steps that follow a completed WORK step.
    if run.quiesced_at is not None:
        run.quiesced_at = None
        run_context.save_run()
    # A git step may add to the worktree pool, which is deleted when the run's processes are killed.
    if (turn.kind not in ("call", "chore") or run.repository) and not run.may_have_processes:
        run.may_have_processes = True
        run_context.save_run()


def _start_session(run_context: RunContext, ticket: Ticket, assignment: Assignment) -> Session:
    session = fallback.assign_session(run_context, ticket, assignment)
    agent_admission.acquire_slot(run_context, ticket, session.backend)
    ticket.conversation.session_id, session.ticket, session.last_ticket = session.id, ticket.seq, ticket.seq
    run_context.transition_session(session, "start")
    return session
