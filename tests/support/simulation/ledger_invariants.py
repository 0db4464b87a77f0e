"""Invariants that are checked against the ledger after every commit."""

from collections import Counter

from tests.support.core_harness import RUN_ID
from watchbill.catalog.generation import Budget
from watchbill.core.model.mission import COMPLETE
from watchbill.core.model.outcome import FailureCode
from watchbill.core.model.run_context import DEFAULT_MAX_DEPTH
from watchbill.core.model.ticket import DONE, FAILED, SKIPPED, TERMINAL_STATES, PipelineStep, TicketKind

_PROVIDER_FAILURES = (FailureCode.RATE_LIMIT, FailureCode.USAGE_LIMIT, FailureCode.BAD_KEY)


class LedgerInvariants:
    def __init__(self, state, plan, agents):
        self.state, self.plan, self.agents = state, plan, agents
        self.done_seqs = set()
        """The tickets that were done at the last check."""
        self.failed_seqs = set()
        """The tickets that have ever failed, or been started anew."""
        self.rewind_counts = Counter()
        self.retry_counts = Counter()
        self.outputs = {}
        """The output with which each ticket was last done, by `seq`."""

    def record_ticket_event(self, seq, event, detail):
        state = self.state
        self.rewind_counts[seq] += event == "rewind"
        self.retry_counts[seq] += event == "retry"
        is_retry = (detail or "").startswith(("RETRY", "RED_MERGE"))
        if event == "rewind" and not is_retry and seq in state.revisions.planned_seqs:
            self.done_seqs.discard(seq)
            state.repository.record_rewind(ticket := state.snapshot.tickets[seq])
            if not ticket.has_published_output:
                self.outputs.pop(seq, None)
            if ticket.rework and ticket.rework.replaced_turn_count:  # Its unread results are discarded.
                self.failed_seqs.add(seq)
        elif event == "rewind" and state.snapshot.tasks[seq].always:
            # A retry returns the `always` tasks downstream to pending, and permits one more run of each.
            self.done_seqs.discard(seq)
            state.repeat_permits[seq] += 1
            state.rewound_seqs.add(seq)
        elif event == "rewind" and (check_state := state.snapshot.tickets[seq].checks):
            if check_state.broken_seq is not None:  # An audit reopened it.
                self.done_seqs.discard(seq)
                state.rewound_seqs.add(seq)
        elif event == "fail" or (event == "finish" and (detail or "").startswith("ACCEPTED")):
            # A terminal ticket discards its unread messages, and a retry or a revision may reopen it.
            state.operator_messages.pop(seq, None)
            self.failed_seqs.add(seq)

    def check_invariants(self, reader):
        snapshot = self.state.snapshot
        children = [ticket for ticket in snapshot.tickets if ticket.kind is TicketKind.DELEGATION]
        self._check_processes(snapshot)
        self._check_cost(snapshot)
        assert len(set(reader.list_task_keys(RUN_ID))) == len(snapshot.tasks), "two tasks have one key"
        self._check_delegation_limits(snapshot, children)
        self._check_unread_results(snapshot, children)
        for ticket in snapshot.tickets:
            self._check_reason(ticket)
        done = {ticket.seq for ticket in snapshot.tickets if ticket.state is DONE}
        assert done >= self.done_seqs, "a done ticket was reopened"
        for seq in done - self.done_seqs:
            ticket, task = snapshot.tickets[seq], snapshot.tasks[seq]
            if task.for_each:
                self._check_items(ticket)
            elif not (task.finished or ticket.policy.is_audit or ticket.history_update):
                self._check_verification(ticket, task)
                self._check_work(
                    ticket, task, reader, [child for child in children if child.parent_seq == seq]
                )
            if output := reader.get_outputs(RUN_ID).get(seq):
                self.outputs[seq] = output.content
        self.done_seqs = done
        self._check_landed_commits(snapshot)
        self.state.revisions.check_ledger()

    def _check_landed_commits(self, snapshot):
        # A ticket's commit can reach the branch without the ticket finishing: its LAND fails afterwards, or
        # another member of its batch moves the branch. Only an operator can then send it back to its agent.
        land_counts = Counter(turn.ticket for turn in snapshot.turns if turn.step is PipelineStep.LAND)
        for seq, count in Counter(self.state.repository.landed_seqs).items():
            if snapshot.tickets[seq].location.merge_target:
                repeat_count = min(land_counts[seq] - 1, self.retry_counts[seq])
                assert count <= 1 + self.rewind_counts[seq] + repeat_count, "a task landed twice"
        if snapshot.run.state == "done":
            assert self.state.are_landed_checks_passing(), "done, though an earlier check did not pass"

    def _check_processes(self, snapshot):
        processes = self.state.list_live_processes()
        slot_count = sum(snapshot.tickets[process.turn.ticket].requires_slot for process in processes)
        assert slot_count <= self.plan.max_concurrency + self.state.scenario.is_isolated, "too many turns"
        assert not (snapshot.run.quiesced_at and processes), "a quiescent run has a process"

    def _check_cost(self, snapshot):
        costs = {turn.id: turn.usage.cost if turn.usage else 0 for turn in snapshot.turns}
        assert (snapshot.run.cost or 0) == sum(costs.values()), "cost was miscounted"
        for turn in snapshot.turns:
            if turn.outcome and (process := self.state.processes.get(turn.id)) and not process.is_in_backup:
                assert costs[turn.id] == process.cost, "cost was lost"

    def _check_delegation_limits(self, snapshot, children):
        lead = self.plan.lead and self.agents[self.plan.lead].main
        budget, max_depth = (lead.budget, lead.max_depth) if lead else (Budget(), DEFAULT_MAX_DEPTH)
        open_count = sum(child.state not in TERMINAL_STATES for child in children)
        assert open_count <= budget.max_concurrent_children, "too many children"
        for child in children:
            caller = self.agents[snapshot.tasks[child.parent_seq].target]
            assert snapshot.tasks[child.seq].target in caller.allowed_children, "a forbidden edge"
            assert child.depth == snapshot.tickets[child.parent_seq].depth + 1 <= max_depth, (
                "a forbidden depth"
            )

    def _check_unread_results(self, snapshot, children):
        """Assert that the result of each of `children` stays unread until a turn that received it has
        completed.
        """
        expected_ids = {
            _get_result_id(child)
            for child in children
            if self._is_result_expected(child)
            and snapshot.tickets[child.parent_seq].state not in TERMINAL_STATES
        }
        unread_ids = {message.id for message in snapshot.unread_messages}
        read_ids = _collect_read_messages(self.state.processes.values()).keys()
        assert expected_ids <= unread_ids | read_ids, "a result never reached its parent"

    def _is_result_expected(self, child):
        return (
            child.state is DONE
            and not child.provenance.batch_seqs
            and child.parent_seq not in self.failed_seqs
        )

    def _check_reason(self, ticket):
        if ticket.state is FAILED and self.state.snapshot.tasks[ticket.seq].kind == "agent":
            assert ticket.reason.code not in _PROVIDER_FAILURES, "a provider's failure failed a task"
        elif ticket.state is SKIPPED and not ticket.is_removed:
            last_process = self.state.list_started_processes(ticket.seq)[-1]
            assert (last_process.turn.step, last_process.exit_status) == (PipelineStep.WHEN, 1), (
                "skipped, though `when` did not exit with status 1"
            )

    def _check_items(self, ticket):
        items = [
            candidate
            for candidate in self.state.snapshot.tickets
            if candidate.kind is TicketKind.ITEM and candidate.parent_seq == ticket.seq
        ]
        assert ticket.seq in self.state.accepted_seqs or all(
            item.state in (DONE, SKIPPED) for item in items
        ), "done with an item unfinished"

    def _check_verification(self, ticket, task):
        passed_turns = []
        for process in self.state.list_started_processes(ticket.seq):
            if process.turn.step is PipelineStep.WORK:
                passed_turns.clear()
            elif process.is_completed:
                passed_turns.append(process.turn)
        passed_checks = {turn.check_name for turn in passed_turns if turn.step is PipelineStep.CHECK}
        assert passed_checks >= {check.name for check in task.checks}, "done, though a check did not pass"
        if ticket.location and ticket.location.merge_target and ticket.turn_count:
            assert [turn.step for turn in passed_turns[-1:]] == [PipelineStep.LAND], (
                "done, though it was not merged"
            )
            repository = self.state.repository
            change = repository.pending_changes.get(ticket.seq)
            assert change is None or change in repository.get_changes(ticket.location.merge_target), (
                "done, though its change did not land"
            )

    def _check_work(self, ticket, task, reader, children):
        state = self.state
        if ticket.kind is TicketKind.LEAD:
            assert state.snapshot.run.mission.goal.state is COMPLETE, "done with its goal incomplete"
        work_processes = [
            process
            for process in state.list_started_processes(ticket.seq)
            if process.turn.step is PipelineStep.WORK
        ]
        if ticket.seq in state.accepted_seqs or ticket.kind is TicketKind.GOAL_CHECK:
            return
        read_messages = _collect_read_messages(work_processes)
        for text in state.operator_messages[ticket.seq]:
            assert text in (task.description, *read_messages.values()), "a message was never read"
        for child in children:
            assert child.state in TERMINAL_STATES, "done with a child open"
            if self._is_result_expected(child):
                assert _get_result_id(child) in read_messages, "a result never reached its parent"
        # It was a placeholder for an attached session.
        if ticket.kind is TicketKind.WAKE_UP and not work_processes:
            return
        assert work_processes[-1].is_completed, "done, though its turn did not complete"
        output = reader.get_outputs(RUN_ID)[ticket.seq].content
        if ticket.has_published_output:
            # A recheck may have reopened it in the batch in which it was first done.
            first_outputs = [process.turn.id.encode() for process in work_processes]
            expected_outputs = [self.outputs[ticket.seq]] if ticket.seq in self.outputs else first_outputs
            assert output in expected_outputs, "a repair replaced its output"
        else:
            assert output == work_processes[-1].turn.id.encode(), "its result was lost"
        assert not task.reviewer or ticket.verdict, "done with no verdict"


def _get_result_id(child):
    return f"{child.id}-{child.revision}"


def _collect_read_messages(processes):
    return {
        key: text for process in processes if process.is_completed for key, text in process.messages.items()
    }
