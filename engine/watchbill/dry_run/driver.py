"""The dry run of a graph: the real core and ledger on a simulated clock, with no model, command or git."""

import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path

from watchbill.catalog.project import Project as LoadedProject
from watchbill.core import operator_commands, run_creation
from watchbill.core.collaboration import authorization, verdicts
from watchbill.core.model import events as e
from watchbill.core.model.change_set import (
    AdoptTurn,
    InspectTurn,
    KillRunProcesses,
    KillTurn,
    LaunchTurn,
    PublishedProject,
    StashChanges,
)
from watchbill.core.model.engine_state import EngineState
from watchbill.core.model.outcome import FailureCode, Outcome, TurnResult
from watchbill.core.model.run import RunRepository
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import NEEDS_HUMAN, OutputState, PipelineStep, Verdict
from watchbill.core.model.turn import Turn
from watchbill.core.pipeline import typed_outputs
from watchbill.core.pipeline.control_flow import FLOW_STEPS
from watchbill.dry_run.script import DryRunScript
from watchbill.dry_run.script_keys import to_script_key
from watchbill.dry_run.scripted_executor import LOST_RESULT, ScriptedExecutor, ScriptedWork
from watchbill.dry_run.scripted_outputs import ScriptedOutputs
from watchbill.dry_run.virtual_clock import VirtualClock
from watchbill.errors import RequestError
from watchbill.execution import prompts
from watchbill.execution.executor import dispatch_turn_effect
from watchbill.execution.internal_steps import InternalSteps
from watchbill.execution.turn_spec import TurnSpec
from watchbill.graphs.plan import Plan, Task, iterate_tasks
from watchbill.home import Home
from watchbill.ledger.database import Ledger
from watchbill.queries.status import get_run_view
from watchbill.queries.views import RunView, View
from watchbill.runtime.batch_processor import Action, BatchProcessor, BatchResult

DRY_RUN_ID = "0" * 12
_DEFAULT_TURN_SECONDS = {"agent": 60.0, "run": 5.0, "call": 1.0, "shell": 1.0}
_EXIT_STATUS_BY_TEST_RESULT = {"run": 0, "done": 0, "skip": 1, "repeat": 1, "fail": 2}
"""The exit status of a `when` or `until` command for each scripted result."""
_MAX_SIMULATED_SECONDS = 30 * 86400
"""The limit on simulated time, which ends a script whose last turn always reaches a usage limit."""


@dataclass(slots=True)
class TimelineEntry(View):
    at: float
    """Seconds since the start."""
    task: str
    event: str
    state: str
    detail: str | None
    running: int
    """The number of turns in progress at that time."""
    brief: str | None = None


@dataclass(slots=True)
class RehearsalView(RunView):
    timeline: list[TimelineEntry] = field(default_factory=list)
    rehearsal: bool = True


def simulate_run(project: LoadedProject, plan: Plan, script: DryRunScript) -> RehearsalView:
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Ledger.create_placeholder("the dry run")) as ledger,
    ):
        batch_processor = BatchProcessor(ledger, {task.target for task in iterate_tasks(plan.tasks)})
        with closing(batch_processor.writer):
            return _DryRunDriver(Home(Path(directory)), ledger, batch_processor, script, plan).run_graph(
                project
            )


class _DryRunDriver:
    def __init__(
        self, home: Home, ledger: Ledger, batch_processor: BatchProcessor, script: DryRunScript, plan: Plan
    ) -> None:
        self._home, self._ledger, self._batch_processor, self._script = home, ledger, batch_processor, script
        self._plan = replace(plan, notify=())
        self._outputs = ScriptedOutputs(plan)
        self._start_time = time.time()
        self._clock = VirtualClock(self._start_time)
        self._executor = ScriptedExecutor(self._clock)
        self._pending_actions: list[Action] = []
        self._counts: Counter[tuple[str, str]] = Counter()
        self._task_id_by_ticket: dict[str, str] = {}
        self._timeline: list[TimelineEntry] = []
        self._latest_entries: dict[str, TimelineEntry] = {}

    def run_graph(self, project: LoadedProject) -> RehearsalView:
        plan = self._plan
        workspace = Path(plan.workspace)
        is_in_repository = any((item / ".git").exists() for item in (workspace, *workspace.parents))
        repository = RunRepository("", "", "", "") if plan.isolation != "none" and is_in_repository else None
        published_project = PublishedProject(plan.project or "", plan.generation, live=project.live_settings)
        start_request = run_creation.StartRequest(
            DRY_RUN_ID, plan, published_project, project.generation, None, repository
        )
        self._pending_actions.append(partial(run_creation.start_run, request=start_request))
        while self._pending_actions or self._advance_clock():
            self._process_batch()
        with self._ledger.open_snapshot() as reader:
            view = get_run_view(reader, DRY_RUN_ID)
        view = replace(view, id="rehearsal", branch=None, name=f"rehearsal of {view.name}")
        view_fields = {item.name: getattr(view, item.name) for item in fields(view)}
        return RehearsalView(**view_fields, timeline=self._timeline)

    def _advance_clock(self) -> bool:
        """Move the clock to the next event. Return False if the run is quiescent or nothing is pending."""
        engine_state = self._batch_processor.engine_state
        if (
            not (engine_state and DRY_RUN_ID in engine_state.runs)
            or engine_state.runs[DRY_RUN_ID].run.quiesced_at is not None
        ):
            return False
        if (due_time := self._clock.find_next_event_time(engine_state)) is None:
            return False
        self._clock.now = max(self._clock.now, due_time)
        return True

    def _process_batch(self) -> None:
        actions, self._pending_actions, engine_state = (
            self._pending_actions,
            [],
            self._batch_processor.engine_state,
        )
        events = self._clock.pop_due_events(engine_state) if engine_state and not actions else []
        if self._clock.now - self._start_time > _MAX_SIMULATED_SECONDS:
            actions.append(
                lambda engine_state: operator_commands.stop_run(engine_state.activate_run(DRY_RUN_ID))
            )
        batch = self._batch_processor.commit_batch(self._clock.now, events, actions)
        run_context = batch.engine_state.runs.get(DRY_RUN_ID)
        self._record_timeline(batch, run_context)
        if run_context:
            self._run_effects(batch, run_context)

    def _record_timeline(self, batch: BatchResult, run_context: RunContext | None) -> None:
        self._task_id_by_ticket |= {ticket.id: task.id for ticket, task in batch.changes.tasks.items()}
        for entry in batch.changes.journal:
            if entry.kind == "ticket" and entry.event != "release":
                elapsed_seconds, running_count = (
                    round(entry.at - self._start_time, 3),
                    len(run_context.turns) if run_context else 0,
                )
                timeline_entry = TimelineEntry(
                    elapsed_seconds,
                    self._task_id_by_ticket[entry.subject],
                    entry.event,
                    entry.state,
                    entry.detail,
                    running_count,
                )
                self._timeline.append(timeline_entry)
                self._latest_entries[timeline_entry.task] = timeline_entry

    def _run_effects(self, batch: BatchResult, run_context: RunContext) -> None:
        for ticket in batch.changes.tickets:
            if ticket.state is NEEDS_HUMAN and ticket.step is PipelineStep.APPROVAL:
                self._pending_actions.append(partial(_approve_ticket, ticket.seq))
        for effect in batch.changes.effects:
            match effect:
                case LaunchTurn() | AdoptTurn() | KillTurn() | InspectTurn():
                    dispatch_turn_effect(
                        effect,
                        self._executor,
                        lambda turn: TurnSpec(turn, self._build_scripted_work(run_context, turn)),
                    )
                case KillRunProcesses():
                    self._clock.schedule_event(e.RunProcessesKilled(DRY_RUN_ID))
                case StashChanges() if run_context.run.pending_stash:
                    self._clock.schedule_event(
                        e.StashSucceeded(DRY_RUN_ID, run_context.run.pending_stash.name)
                    )

    def _build_scripted_work(self, run_context: RunContext, turn: Turn) -> ScriptedWork:
        """Return the scripted result of `turn`.

        For an agent, also record its prompt and queue its verdict.
        """
        ticket = run_context.tickets[turn.ticket]
        task_id = run_context.get_task(ticket).id
        if turn.session:
            self._latest_entries[task_id].brief = self._render_prompt(run_context, turn)
        if turn.step in FLOW_STEPS:
            report = InternalSteps(self._home, self._ledger).prepare_step(run_context, turn)()
            return ScriptedWork(report.result, step_result=report.step_result)
        if turn.kind == "chore":
            has_own_worktree = ticket.location and ticket.location.merge_target
            needs_setup = turn.step is PipelineStep.WORKTREE and run_context.plan.setup and has_own_worktree
            step_result = e.StepResult(
                "rehearsed", "rehearsed", stale_worktrees=(ticket.id,) if needs_setup else ()
            )
            return ScriptedWork(_build_completed_result(), step_result=step_result)
        script, duration_seconds = self._script.get_task_script(task_id), _DEFAULT_TURN_SECONDS[turn.kind]
        if turn.step in (PipelineStep.WHEN, PipelineStep.UNTIL_COMMAND):
            status = _EXIT_STATUS_BY_TEST_RESULT[
                script.when
                if turn.step is PipelineStep.WHEN
                else script.get_loop_test(self._increment_count(task_id, "until"))
            ]
            return ScriptedWork(
                _build_failed_result("scripted failure") if status else _build_completed_result(),
                duration_seconds,
                status,
            )
        if (
            turn.check_index == 0
            and not (check := script.get_check(self._increment_count(task_id, "check"))).passes
        ):
            return ScriptedWork(_build_failed_result(check.output), duration_seconds)
        if turn.step is not PipelineStep.WORK:
            return ScriptedWork(_build_completed_result(), duration_seconds)
        if ticket.policy.is_review and ticket.parent_seq is not None:
            reviewed_id = run_context.get_task(run_context.tickets[ticket.parent_seq]).id
            verdict = self._script.get_task_script(reviewed_id).get_verdict(
                self._increment_count(reviewed_id, "verdict")
            )
            self._pending_actions.append(
                partial(_record_verdict, turn.id, Verdict(verdict.action, verdict.reason, verdict.assignee))
            )
            return ScriptedWork(_build_completed_result(), duration_seconds)
        return self._build_scripted_work_step(run_context.get_task(ticket), turn, duration_seconds)

    def _build_scripted_work_step(self, task: Task, turn: Turn, default_seconds: float) -> ScriptedWork:
        entry = self._script.get_task_script(task.id).get_turn(self._increment_count(task.id, "turn"))
        duration_seconds = default_seconds if entry.duration_seconds is None else entry.duration_seconds
        match entry.action:
            case "output":
                return ScriptedWork(self._produce_output(task, turn, entry.text), duration_seconds)
            case "fail":
                return ScriptedWork(_build_failed_result(entry.text), duration_seconds)
            case "crash":
                return ScriptedWork(LOST_RESULT, duration_seconds)
            case "quota":
                result = replace(_build_failed_result("usage limit"), failure=FailureCode.USAGE_LIMIT)
                return ScriptedWork(
                    replace(result, resets_at=self._clock.now + entry.pause_seconds),
                    entry.duration_seconds or 0,
                )
        # A turn that hangs may have no timeout, and then only this event ends the dry run.
        self._clock.schedule_event(
            e.RunTimerFired(DRY_RUN_ID), self._start_time + _MAX_SIMULATED_SECONDS + 1 - self._clock.now
        )
        return ScriptedWork(None)

    def _produce_output(self, task: Task, turn: Turn, scripted_text: str) -> TurnResult:
        """Return the result of `turn` of `task` for `scripted_text`, and submit a typed output."""
        try:
            output = self._outputs.build_output(task, scripted_text)
        except RequestError as error:
            return replace(_build_failed_result(error.message), failure=FailureCode.INVALID_OUTPUT)
        if task.output_schema:
            self._pending_actions.append(partial(_submit_output, turn.ticket, output))
        return replace(_build_completed_result(), output=output)

    def _render_prompt(self, run_context: RunContext, turn: Turn) -> str:
        ticket, output_directory = run_context.tickets[turn.ticket], self._home.runs_directory
        output_directory.mkdir(exist_ok=True)
        for task_id, seq in run_context.dependencies.get_dependency_seqs(ticket).items():
            (output_directory / task_id).write_bytes(self._ledger.read_output(DRY_RUN_ID, seq).content)
        prompt = prompts.build_prompt_spec(run_context, turn)
        context_files = [(name, Path(name)) for name in prompt.task.context if Path(name).is_file()]
        return prompts.render_message(
            prompt, turn, self._ledger, output_directory, context_files, has_history=True
        )

    def _increment_count(self, task_id: str, counter_name: str) -> int:
        """Increment the counter `counter_name` of `task_id`, which all iterations share, and return its
        previous value.
        """
        key = to_script_key(task_id), counter_name
        self._counts[key] += 1
        return self._counts[key] - 1


def _approve_ticket(seq: int, engine_state: EngineState) -> None:
    operator_commands.approve_tickets(engine_state.activate_run(DRY_RUN_ID), seq)


def _submit_output(seq: int, output: bytes, engine_state: EngineState) -> None:
    run_context = engine_state.activate_run(DRY_RUN_ID)
    typed_outputs.store_output(run_context, run_context.tickets[seq], output, OutputState.SUBMITTED)


def _record_verdict(turn_id: str, verdict: Verdict, engine_state: EngineState) -> None:
    caller = authorization.identify_caller(engine_state, DRY_RUN_ID, turn_id)
    try:
        verdicts.record_verdict(caller, verdict)
    except RequestError as error:  # A real reviewer would react to the error in the same way.
        verdicts.record_verdict(caller, Verdict("revise", error.message))


def _build_completed_result() -> TurnResult:
    return TurnResult(Outcome.COMPLETED, "rehearsal")


def _build_failed_result(detail: str) -> TurnResult:
    return TurnResult(Outcome.FAILED, "rehearsal", FailureCode.EXIT_STATUS, detail)
