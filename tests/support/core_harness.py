"""A test harness for the real core and ledger, with a fake clock and no process behind any turn."""

import json
from functools import partial

from tests.support.ledgers import ensure_empty_ledger
from watchbill.catalog.project import load_project
from watchbill.core import run_creation
from watchbill.core.collaboration import authorization
from watchbill.core.model import events as e
from watchbill.core.model.change_set import LaunchTurn, PublishedProject
from watchbill.core.model.outcome import Outcome, TurnResult
from watchbill.dry_run.virtual_clock import VirtualClock
from watchbill.errors import WatchbillError
from watchbill.graphs.planner import plan_graph, plan_lead
from watchbill.ledger.database import Ledger
from watchbill.queries.status import get_run_view
from watchbill.runtime.batch_processor import BatchProcessor

RUN_ID = "0123456789ab"
START_TIME = 1_800_000_000.0
SETTINGS = {"backend": "a", "backends": {name: {"type": "command", "command": [name]} for name in "ab"}}
READ_ONLY_AGENT = {"child": {"tools": ["read", "exec", "agent-control"]}}
"""The definition of an agent that cannot write, so that several can share a directory."""


def build_completed_result(output=b""):
    return TurnResult(Outcome.COMPLETED, "exit status", output=output)


def build_failed_result(failure, detail="it went wrong", **fields):
    return TurnResult(Outcome.FAILED, "exit status", failure, detail, **fields)


LOST_RESULT = TurnResult(Outcome.LOST, "none", detail="no proof")
UNSTARTED_RESULT = TurnResult(Outcome.UNSTARTED, "claim", detail="never started")


def build_start_action(project, graph, run_id=RUN_ID, **options):
    """Return the action that starts a run: a mission if `graph` is a string, a chat if it is None, and
    otherwise that graph.
    """
    if graph is None or isinstance(graph, str):
        kind = "mission" if graph else "chat"
        plan_result = plan_lead(
            project,
            kind=kind,
            agent=None,
            request=graph or "",
            checks=options.pop("checks", ()),
            workspace=None,
            env={},
        )
    else:
        plan_result = plan_graph(graph, project, inputs={}, workspace=None, env={})
    published_project = PublishedProject(
        str(project.root), project.generation.hash, live=project.live_settings
    )
    return partial(
        run_creation.start_run,
        request=run_creation.StartRequest(
            run_id, plan_result.plan, published_project, project.generation, **options
        ),
    )


class CoreHarness:
    def __init__(self, directory, ledger=None):
        self.directory = directory
        (directory / "agents").mkdir(parents=True)
        (directory / "agents/implement.yaml").write_text(json.dumps({"id": "implement", **READ_ONLY_AGENT}))
        self.ledger = ledger or Ledger.open_for_writing(ensure_empty_ledger(directory / "ledger.db"))
        self.batch_processor = BatchProcessor(self.ledger, {"work"})
        self.clock = VirtualClock(START_TIME)
        self.launched_turns = []
        self.effects = []
        """The effects of the latest batch."""
        self.configure_project()

    @property
    def now(self):
        return self.clock.now

    @now.setter
    def now(self, time):
        self.clock.now = time

    def close(self):
        self.batch_processor.writer.close()
        self.ledger.close()

    def configure_project(self, **settings):
        (self.directory / "watchbill.yaml").write_text(json.dumps(SETTINGS | settings))
        self.project = load_project(self.directory)
        published_project = PublishedProject(
            str(self.project.root), self.project.generation.hash, live=self.project.live_settings
        )
        self.execute_action(
            lambda engine_state: run_creation.publish_project(
                engine_state, published_project, self.project.generation
            )
        )

    def restart_engine(self):
        self.batch_processor.engine_state = None
        self.post_events()

    def submit_run(self, graph, run=RUN_ID, **options):
        return self.execute_action(build_start_action(self.project, graph, run, **options))

    def execute_action(self, action):
        (result,) = self._commit_batch((), [action]).action_results
        if isinstance(result, WatchbillError):
            raise result
        return result

    def run_command(self, function, *arguments, run=RUN_ID, **options):
        """Apply the operator command `function` to the run `run`, and return its result."""
        return self.execute_action(
            lambda engine_state: function(engine_state.activate_run(run), *arguments, **options)
        )

    def call_tool(self, turn, function, *arguments, **options):
        """Call `function` as the agent of `turn`, and return its result."""
        return self.execute_action(
            lambda engine_state: function(self._identify_caller(engine_state, turn), *arguments, **options)
        )

    def post_events(self, *events):
        self._commit_batch(events, ())

    def end_turn(self, result, turn=None, usage=None, **fields):
        """End `turn`, by default the most recently launched turn, with `result`."""
        turn = turn or self.launched_turns[-1]
        self.post_events(e.TurnEnded(turn.run, turn.id, result, usage, **fields))

    def advance_clock(self, seconds):
        """Advance the clock by `seconds` and fire the timers that have expired."""
        self.now += seconds
        self.post_events(*self.clock.pop_due_events(self.batch_processor.engine_state))

    def list_delivered_messages(self, turn):
        """Return the unread messages that were delivered to `turn`."""
        return [
            message
            for mailbox in self.batch_processor.engine_state.runs[turn.run].unread_messages.values()
            for message in mailbox.values()
            if message.turn == turn.id
        ]

    def get_run_view(self, run=RUN_ID):
        with self.ledger.open_snapshot() as reader:
            return get_run_view(reader, run)

    def read_journal(self, run=RUN_ID):
        with self.ledger.open_snapshot() as reader:
            return [entry for _, entry in reader.list_journal_entries(run)]

    def _identify_caller(self, engine_state, turn):
        engine_state.activate_run(turn.run)
        return authorization.identify_caller(engine_state, turn.run, turn.id)

    def _commit_batch(self, events, actions):
        batch = self.batch_processor.commit_batch(self.now, events, actions)
        assert not self.batch_processor.quarantined_runs
        self.effects = batch.changes.effects
        self.launched_turns += [effect.turn for effect in self.effects if isinstance(effect, LaunchTurn)]
        return batch
