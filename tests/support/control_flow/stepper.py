"""Steps a graph on the core harness by task path. Internal steps run for real, and commands are scripted."""

import json

from tests.support.core_harness import RUN_ID, build_failed_result
from watchbill.core.model.events import RunProcessesKilled
from watchbill.core.model.outcome import FailureCode, Outcome, TurnResult
from watchbill.core.pipeline.control_flow import FLOW_STEPS
from watchbill.execution.flow_steps import prepare_flow_step
from watchbill.queries.id_resolution import resolve_reference

FLAG_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}, "parts": {"type": "array"}}}


def build_task(task_id, *dependencies, **keys):
    return {"id": task_id, "run": "x", "dependencies": list(dependencies), "output": FLAG_SCHEMA, **keys}


def build_test(task_id, expected=True):
    return {"task": task_id, "field": "ok", "equals": expected}


class GraphStepper:
    def __init__(self, harness, tasks, *, repository=None, **keys):
        """Submit `tasks` to `harness`, with the graph-level `keys`."""
        self.harness = harness
        graph = {"maxRetriesPerTask": 0, "maxConcurrency": 8, "tasks": tasks, **keys}
        harness.submit_run(graph, repository=repository)
        self.run_internal_steps()

    @property
    def run_context(self):
        return self.harness.batch_processor.engine_state.runs.get(RUN_ID)

    def run_internal_steps(self):
        while run_context := self.run_context:
            if turns := [turn for turn in run_context.turns.values() if turn.step in FLOW_STEPS]:
                self.harness.post_events(prepare_flow_step(self.harness.ledger, run_context, turns[0])())
            elif run_context.run.is_killing_processes:
                self.harness.post_events(RunProcessesKilled(RUN_ID))
            else:
                return

    def index_open_turns(self):
        turns = self.run_context.turns.values() if self.run_context else ()
        return {self.run_context.tasks[turn.ticket].id: turn for turn in turns}

    def end_turn(self, path, result, **fields):
        self.harness.end_turn(result, self.index_open_turns()[path], **fields)
        self.run_internal_steps()

    def complete_task(self, path, **output):
        content = json.dumps(output).encode()
        self.end_turn(path, TurnResult(Outcome.COMPLETED, "exit status", output=content, is_json=True))

    def fail_task(self, path, exit_status=1):
        self.end_turn(path, build_failed_result(FailureCode.EXIT_STATUS), exit_status=exit_status)

    def run_command(self, function, *arguments):
        self.harness.run_command(function, *arguments)
        self.run_internal_steps()

    def find_seq(self, path):
        with self.harness.ledger.open_snapshot() as reader:
            return resolve_reference(reader, f"{RUN_ID}/{path}").ticket

    def get_ticket_view(self, path):
        return self.harness.get_run_view().tickets[self.find_seq(path)]
