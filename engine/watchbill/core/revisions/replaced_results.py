"""Recording in a ticket's history the definition and the result that a revision replaces."""

from collections.abc import Sequence

import msgspec

from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import Ticket
from watchbill.core.pipeline import landed_commits
from watchbill.core.revisions.changes import REPLACING_ACTIONS
from watchbill.graphs.plan import Task
from watchbill.graphs.structs import to_builtin_type
from watchbill.graphs.task_comparison import iterate_changed_fields

MAX_RECORDED_BYTES = 64 * 2**10


def record_replaced_results(run_context: RunContext, tickets: Sequence[Ticket]) -> None:
    """Move to the journal the output of each of `tickets` whose pending change replaces its result."""
    changes, run_id = run_context.changes, run_context.run.id
    replaced = [
        ticket
        for ticket in tickets
        if ticket.turn_count and ticket.pending_change and ticket.pending_change.action in REPLACING_ACTIONS
    ]
    seqs = [ticket.seq for ticket in replaced]
    outputs = run_context.engine_state.loader.load_output_prefixes(run_id, seqs, MAX_RECORDED_BYTES + 1)
    for ticket in replaced:
        uncommitted_result = changes.outputs.pop(ticket, None)
        output = uncommitted_result.output if uncommitted_result else outputs.get(ticket.seq)
        changes.cleared_outputs[ticket] = None
        commits = [landed.commit for landed in landed_commits.list_landed_commits(ticket)]
        if not commits and ticket.result and ticket.result.changed_files:
            commits = [ticket.result.commit]
        if output or commits:
            summary = ", commit ".join([f"the result up to turn {ticket.last_turn_id}", *commits])
            run_context.save_ticket(ticket, "replace", summary + _format_text(output or b""))


def record_replaced_task(run_context: RunContext, ticket: Ticket, new_task: Task) -> None:
    """Write to the journal the fields of the task of `ticket` that differ in `new_task`."""
    old_task = run_context.get_task(ticket)
    old_values = {field: getattr(old_task, field) for field in iterate_changed_fields(old_task, new_task)}
    text = _format_text(msgspec.json.encode(old_values, enc_hook=to_builtin_type))
    run_context.save_ticket(ticket, "redefine", f"the previous definition{text}")


def _format_text(content: bytes) -> str:
    """Return `content` as the text that follows a journal entry's description. PostgreSQL rejects NUL."""
    text = content[:MAX_RECORDED_BYTES].decode(errors="replace").replace("\0", "\ufffd").rstrip()
    suffix = "\n[truncated]" if len(content) > MAX_RECORDED_BYTES else ""
    return f":\n{text}{suffix}" if text else ""
