"""Executes a scenario on the real core and ledger, and crashes the engine on both sides of every commit."""

import json
from collections import Counter
from functools import partial
from random import Random

from tests.support.control_flow.scenario import Scenario
from tests.support.core_harness import RUN_ID, UNSTARTED_RESULT, build_failed_result, build_start_action
from watchbill.core import operator_commands
from watchbill.core.model.change_set import AdoptTurn, KillRunProcesses, LaunchTurn
from watchbill.core.model.events import RunProcessesKilled, TurnEnded
from watchbill.core.model.outcome import FailureCode, Outcome, TurnResult
from watchbill.core.model.ticket import PipelineStep
from watchbill.errors import WatchbillError
from watchbill.execution.flow_steps import prepare_flow_step
from watchbill.graphs.plan import build_task_variables
from watchbill.parsing.diagnostics import InvalidFilesError

_MAX_COMMITS = 5000
_MAX_ATTEMPTS = 100


class SimulatedCrashError(Exception):
    pass


class FlowSimulation:
    def __init__(self, harness, seed):
        self._harness, self._random = harness, Random(seed)
        self.scenario, self._start_run = _compile_scenario(harness, seed)
        self.contexts = {}
        """What each command received, by path."""
        self.start_counts = Counter()
        """The number of times that each command started, by path."""
        self._reports = {}
        """The report of each process that started, by turn id. Processes survive crashes."""
        self._resolution_counts = Counter()

    def run_to_end(self):
        """Execute the run until nothing can proceed, and return its view."""
        events, actions = [], [self._start_run]
        for _ in range(_MAX_COMMITS):
            batch = self._commit_with_crash(events, actions)
            events = self._run_effects(batch)
            with self._harness.ledger.open_snapshot() as reader:
                run, tickets = reader.get_run(RUN_ID), reader.list_resident_tickets(RUN_ID)
            actions = self._choose_actions(run, tickets)
            if run.state in ("done", "failed") and run.quiesced_at and not actions:
                return self._harness.get_run_view()
            self._harness.now += 400
            events += self._harness.clock.pop_due_events(batch.engine_state)
        raise AssertionError("the run did not end")

    def _commit_with_crash(self, events, actions):
        """Apply the batch and crash before its commit, then reload the state and apply the batch again."""
        processor, now = self._harness.batch_processor, self._harness.now
        try:
            batch = processor.commit_batch(now, events, actions, _crash)
        except SimulatedCrashError:
            batch = processor.commit_batch(now, events, actions)
        assert not processor.quarantined_runs, processor.quarantined_runs
        assert not [result for result in batch.action_results if isinstance(result, WatchbillError)]
        if self.scenario.seed % 4 < 2:  # Otherwise the next batch first meets the state that this one left.
            processor.engine_state = None
        return batch

    def _run_effects(self, batch):
        """Execute the effects of `batch`, and return the events that the next batch receives."""
        events = []
        for effect in batch.changes.effects:
            if isinstance(effect, KillRunProcesses):
                events.append(RunProcessesKilled(RUN_ID))
            elif isinstance(effect, LaunchTurn | AdoptTurn) and not (turn := effect.turn).outcome:
                run_context = batch.engine_state.runs[RUN_ID]
                if turn.kind == "chore":
                    self._reports[turn.id] = prepare_flow_step(self._harness.ledger, run_context, turn)()
                elif isinstance(effect, AdoptTurn):
                    self._reports.setdefault(turn.id, TurnEnded(RUN_ID, turn.id, UNSTARTED_RESULT))
                elif self._random.random() < 0.9:  # Otherwise the crash precedes the launch.
                    assert turn.id not in self._reports, f"turn {turn.id} started twice"
                    self._reports[turn.id] = self._run_process(run_context, turn)
                else:
                    self._harness.batch_processor.engine_state = None
        run_context = batch.engine_state.runs.get(RUN_ID)
        open_turn_ids = (
            [turn_id for turn_id in run_context.turns if turn_id in self._reports] if run_context else []
        )
        events += [self._reports[turn_id] for turn_id in open_turn_ids if self._random.random() < 0.8]
        self._random.shuffle(events)
        return events

    def _run_process(self, run_context, turn):
        scenario, ticket, task = (
            self.scenario,
            run_context.tickets[turn.ticket],
            run_context.tasks[turn.ticket],
        )
        outputs = {
            name: self._harness.ledger.read_output(RUN_ID, seq).value
            for name, seq in run_context.dependencies.get_dependency_seqs(ticket).items()
        }
        if turn.step is PipelineStep.WHEN:
            return _build_report(turn, scenario.is_when_true(task.id))
        if turn.step is PipelineStep.UNTIL_COMMAND:
            return _build_report(turn, scenario.is_until_true(task.id, outputs))
        variables = build_task_variables(run_context.plan, task)
        self.contexts[task.id] = context = {
            "x": variables["WATCHBILL_INPUT_X"],
            "item": variables.get("WATCHBILL_ITEM"),
            "iteration": int(variables.get("WATCHBILL_ITERATION", 0)) or None,
            "outputs": outputs,
        }
        self.start_counts[task.id] += 1
        if scenario.has_failure(task.id) and self.start_counts[task.id] == 1:
            return _build_report(turn, False)
        is_typed = task.output_schema is not None
        output = scenario.compute_output(task.id, is_typed, context)
        return _build_report(turn, True, (json.dumps(output) if is_typed else output).encode(), is_typed)

    def _choose_actions(self, run, tickets):
        commands = []
        for ticket, task in tickets:
            if ticket.state == "needs_human":
                assert ticket.reason.code == "MAX_ITERATIONS", ticket.reason
                action = self.scenario.list_resolutions(task.id)[self._resolution_counts[task.id]]
                self._resolution_counts[task.id] += 1
                commands.append(partial(operator_commands.resolve_tickets, seq=ticket.seq, action=action))
            elif ticket.state == "failed" and ticket.step == "work" and self.scenario.retries_failures:
                commands.append(partial(operator_commands.retry_tickets, seq=ticket.seq))
        if run.state in ("paused", "stopped") and self._random.random() < 0.5:
            commands.append(operator_commands.resume_run)
        elif run.state == "running" and not commands and self._random.random() < 0.1:
            commands.append(self._random.choice([operator_commands.pause_run, operator_commands.stop_run]))
        return [partial(_apply_command, command) for command in commands]


def _compile_scenario(harness, seed):
    """Return the first scenario for `seed` in which every task can run, and the action that starts it."""
    for attempt in range(_MAX_ATTEMPTS):
        scenario = Scenario(seed, attempt)
        for name, graph in (scenario.files | {"main.yaml": scenario.graph}).items():
            (harness.directory / name).write_text(json.dumps(graph))
        try:
            return scenario, build_start_action(harness.project, harness.directory / "main.yaml")
        except InvalidFilesError as error:
            if {diagnostic.code for diagnostic in error.diagnostics} - {"NEVER_RUNS", "UNKNOWN_VALUE"}:
                raise
    raise AssertionError(f"no graph of seed {seed} is valid")


def _crash(_changes):
    raise SimulatedCrashError


def _apply_command(command, engine_state):
    run_context = engine_state.activate_run(RUN_ID)
    if command is not operator_commands.pause_run or run_context.run.state == "running":
        command(run_context)


def _build_report(turn, is_success, output=b"", is_json=False):
    if not is_success:
        return TurnEnded(RUN_ID, turn.id, build_failed_result(FailureCode.EXIT_STATUS), exit_status=1)
    result = TurnResult(Outcome.COMPLETED, "exit status", output=output, is_json=is_json)
    return TurnEnded(RUN_ID, turn.id, result, exit_status=0)
