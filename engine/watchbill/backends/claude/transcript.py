"""Claude Code's session transcript, which is the evidence of a turn's outcome if its stdout is lost."""

from collections.abc import Iterator
from pathlib import Path

from watchbill.backends.claude.events import AssistantEvent, UserEvent, parse_event
from watchbill.backends.jsonlines import FileTailer


def read_turn_records(
    config_directory: Path, handle: str, turn_id: str
) -> Iterator[AssistantEvent | UserEvent]:
    """Yield the transcript records of session `handle` under `config_directory`, from the prompt that
    contains `turn_id` to the next prompt, exclusive.
    """
    # Claude Code derives the directory name from the workspace path, so a glob avoids duplicating its rules.
    for path in config_directory.glob(f"projects/*/{handle}.jsonl"):
        is_in_turn = False
        for record in _read_records(path):
            if isinstance(record, UserEvent) and record.is_prompt:
                if is_in_turn:
                    return
                is_in_turn = turn_id in record.message.text
            elif is_in_turn:
                yield record


def _read_records(path: Path) -> Iterator[AssistantEvent | UserEvent]:
    events = map(parse_event, FileTailer(path).read_new_lines())
    return (event for event in events if isinstance(event, AssistantEvent | UserEvent))
