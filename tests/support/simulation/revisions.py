"""A fake operator that revises a graph run at random."""

from copy import deepcopy
from functools import partial
from itertools import count

from tests.support.core_harness import RUN_ID, build_start_action
from tests.support.simulation.state import Command
from watchbill.core import discard
from watchbill.core.amendment.application import apply_amendment
from watchbill.core.amendment.preview import AmendmentOptions, plan_amendment
from watchbill.core.model.state_machine import Reason
from watchbill.core.model.ticket import NEEDS_HUMAN, TERMINAL_STATES, PipelineStep
from watchbill.core.revisions import task_commands
from watchbill.core.revisions.application import apply_revision
from watchbill.core.revisions.planning import plan_revision
from watchbill.core.revisions.validation import require_revisable_run

_MAX_REVISIONS = 10


class FakeReviser:
    def __init__(self, state, project):
        self.state, self.random, self.project = state, state.random, project
        self.graph = deepcopy(state.scenario.workload)
        """The graph as last amended."""
        self._numbers = count()
        self._sent_commands = []

    def generate_commands(self):
        """Yield a revision, or one that was sent before, as a client does whose reply was lost."""
        state, run = self.state, self.state.snapshot.run
        if run.discard_state == "pending" and run.quiesced_at:  # The engine has deleted the branches.
            yield Command(lambda engine_state: discard.complete_discard(engine_state.activate_run(RUN_ID)))
        if state.draw_fault(0.2 if run.is_discarded else "discard"):
            yield Command(lambda engine_state: discard.discard_run(engine_state.activate_run(RUN_ID)))
        if self._sent_commands and state.draw_fault(0.05):
            yield self.random.choice(self._sent_commands)
        if state.scenario.is_isolated and run.tip and state.draw_fault(0.02):
            state.repository.publish_tip()
        if run.revision < _MAX_REVISIONS and state.draw_fault(self._get_revision_probability()):
            builders = [
                self._build_redo,
                self._build_redo,
                self._build_drop,
                self._build_amend,
                self._build_amend,
            ]
            if any(map(_awaits_approval, state.snapshot.tickets)):
                builders += [self._build_reject] * 5
            self._sent_commands.append(command := self.random.choice(builders)())
            yield from [command] * self.random.choice([1, 1, 2])

    def _get_revision_probability(self):
        """Return a probability that favours the brief and the rare situations of the run."""
        snapshot = self.state.snapshot
        if any(ticket.awaits_change or _awaits_approval(ticket) for ticket in snapshot.tickets):
            return 0.4
        return 0.3 if snapshot.run.state == "done" else 0.06

    def _choose_seq(self, predicate):
        """Return the `seq` of a required ticket, which usually satisfies `predicate`."""
        tickets = [ticket for ticket in self.state.snapshot.tickets if ticket.is_required]
        preferred = [ticket for ticket in tickets if predicate(ticket)]
        return self.random.choice(tickets if self.state.draw_fault(0.1) else preferred or tickets).seq

    def _build_command(self, name, function, on_success=None):
        """Return the command `name`, which calls `function` on the run with the options of a revision."""
        snapshot, invariants = self.state.snapshot, self.state.revisions
        confirmed_ids = [
            task.id
            for ticket, task in zip(snapshot.tickets, snapshot.tasks, strict=True)
            if ticket.is_required and not ticket.provenance and self.state.draw_fault(0.4)
        ]
        expected_revision = snapshot.run.revision

        def revise_run(engine_state):
            run_context = engine_state.activate_run(RUN_ID)
            return function(run_context, confirmed_ids=confirmed_ids, expected_revision=expected_revision)

        def record_revision(changes):
            if changes is not None:
                invariants.record_revision(name, expected_revision, changes, confirmed_ids)
            if on_success:
                on_success()

        return Command(revise_run, record_revision)

    def _build_redo(self):
        seq = self._choose_seq(lambda ticket: ticket.state in TERMINAL_STATES)
        has_feedback = self.state.snapshot.tasks[seq].kind == "agent" and self.state.draw_fault(0.7)
        feedback = Reason(task_commands.FEEDBACK, "again") if has_feedback else None
        return self._build_command("redo", partial(task_commands.redo_task, seq=seq, feedback=feedback))

    def _build_reject(self):
        seq = self._choose_seq(_awaits_approval)
        return self._build_command("reject", partial(task_commands.reject_approval, seq=seq, text="approved"))

    def _build_drop(self):
        seq, with_dependants = self._choose_seq(lambda _: True), self.state.draw_fault(0.7)

        def drop_task(run_context, **options):
            revision = task_commands.build_drop_revision(
                run_context, seq, with_dependants=with_dependants, **options
            )
            return apply_revision(run_context, revision)

        return self._build_command("drop", drop_task)

    def _build_amend(self):
        graph, number = deepcopy(self.graph), next(self._numbers)
        tasks = graph["tasks"]
        task = tasks[index := self.random.randrange(len(tasks))]
        earlier_ids = [earlier_task["id"] for earlier_task in tasks[:index]]
        match self.random.choice(
            ["check", "check", "check", "brief", "brief", "limit", "edge", "add", "remove"]
        ):
            case "check":
                task["checks"] = [f"amended-{number}", *task.get("checks", [])][: self.random.randint(0, 2)]
            case "brief":
                task["run" if "run" in task else "description"] = f"text {number}"
            case "limit":
                task["retries"] = self.random.randint(0, 2)
            case "edge" if not isinstance(task.get("forEach"), dict):
                task["dependencies"] = [task_id for task_id in earlier_ids if self.state.draw_fault(0.5)]
            case "remove" if len(tasks) > 1:
                tasks.pop()
            case _:
                tasks.append({"id": f"added-{number}", "assignee": "executor", "dependencies": [task["id"]]})
        plan = build_start_action(self.project, graph).keywords["request"].plan
        return self._build_command(
            "amend",
            partial(_amend_run, plan=plan, generation=self.project.generation),
            partial(setattr, self, "graph", graph),
        )


def _amend_run(run_context, *, plan, generation, confirmed_ids, expected_revision):
    """Amend the run with `plan` and `generation`, and return the changes that the preview had announced."""
    require_revisable_run(run_context, expected_revision)
    options = AmendmentOptions(confirmed_ids)
    preview = plan_amendment(run_context, plan, generation, options)
    changes = plan_revision(run_context, preview.revision)
    apply_amendment(run_context, preview)
    repeated = plan_amendment(run_context, plan, generation, options)
    apply_amendment(run_context, repeated)
    assert not repeated.has_changes, "the same amendment had an effect twice"
    return changes if preview.changes_tasks else None


def _awaits_approval(ticket):
    return ticket.state is NEEDS_HUMAN and ticket.step is PipelineStep.APPROVAL
