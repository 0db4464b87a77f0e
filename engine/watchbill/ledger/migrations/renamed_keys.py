"""The mapping from format 1 record keys to format 2 record keys. A key that is not listed keeps its name."""

from watchbill.ledger.migrations.key_renaming import build_collection_converter, build_renamer

_convert_address = build_renamer(box="mailbox_id")
_convert_addresses = build_collection_converter(_convert_address)
_convert_location = build_renamer(tree="worktree", lands_in="merge_target")
_convert_provenance = build_renamer(
    origin="kind",
    parent="parent_seq",
    reply_to=("reply_to", _convert_address),
    request="request_hash",
    batch="batch_seqs",
    group="group_id",
    deadline="deadline_seconds",
)
_convert_merge_state = build_renamer(
    base="base_commit",
    candidate="candidate_commit",
    onto="target_commit",
    moved="has_target_moved",
    conflicts="conflict_count",
    in_run_tree="has_uncommitted_changes",
    worked="is_work_complete",
    commit="verified_commit",
    set_aside="stash_name",
    tidy_to="tidy_commit",
)
convert_ticket = build_renamer(
    link=("provenance", _convert_provenance),
    place=("location", _convert_location),
    due="timer_deadline",
    held="is_blocked",
    holds="locked_directory",
    turns="turn_count",
    host="worker_id",
    staff="assignment",
    landing=("merge", _convert_merge_state),
    ending="pending_cancellation",
    ran="runtime_seconds",
    steps="pipeline.steps",  # Added by the migration itself.
    step="pipeline.step",
    check="pipeline.check_index",
    session="conversation.session_id",
    note="conversation.previous_turn_reason",
    feedback="conversation.feedback",
    question=("conversation.question", build_renamer(for_person="is_for_operator")),
    excerpt="conversation.output_excerpt",
    has_answered="conversation.has_answered",
    last_report="conversation.last_report_hash",
    asked="conversation.recent_request_hashes",
    repeats="conversation.repeated_request_count",
    failures="retries.failures",
    stalls="retries.stalls",
    losses="retries.consecutive_lost_turns",
    setbacks="retries.consecutive_free_retries",
)

_convert_progress = build_renamer(
    ran="runtime_seconds", idle="idle_seconds", tool_open="is_in_tool_call", steps="step_count"
)
convert_turn = build_renamer(
    started="started_at",
    was_quiet="has_idle_warning",
    reported="has_reported",
    check="check_index",
    host="worker_id",
    vitals=("progress", _convert_progress),
    intent="kill_reason",
    ended="ended_at",
)

_convert_checkpoint = build_renamer(steps="step_count", misses="missed_check_count")
_convert_mission = build_renamer(
    wake="wake_interval_seconds",
    acted="has_progress",
    asked="question_count",
    questions=("questions", build_collection_converter(build_renamer(asked="asked_at"))),
    assumed="assumptions",
    last_check_in="last_progress_check_at",
    marks=("progress_checkpoints", build_collection_converter(_convert_checkpoint)),
)
_convert_pending_stash = build_renamer(back_to="base_commit", failures="failure_count", trouble="last_error")
convert_run = build_renamer(
    checkout="repository",
    mission=("mission", _convert_mission),
    size="ticket_count",
    sessions="session_count",
    due="timer_deadline",
    leftovers=("pending_stash", _convert_pending_stash),
    person_was_told="is_operator_notified",
    rested="quiesced_at",
    hosts="worker_ids",
    sweeping="is_killing_processes",
)

convert_session = build_renamer(
    place=("work_location", _convert_location),
    lasting="is_persistent",
    respawns="respawn_count",
    host="worker_id",
    quiet="has_idle_warning",
)

convert_message = build_renamer(
    request="request_hash", wakes="wakes_recipient", watched="is_from_watch", box="mailbox_id", at="posted_at"
)

SHARED_CONVERTERS = {
    "Group": build_renamer(lead=("lead", _convert_address), members=("members", _convert_addresses)),
    "LeadMode": build_renamer(
        session=("session", _convert_address), watching=("watching", _convert_addresses)
    ),
}
"""The converters of the table `shared`, by `kind`."""
