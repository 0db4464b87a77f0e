"""Infers ordering from a task's text: the tasks that it depends on, and the files that it mentions."""

import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from watchbill.importers.speckit_parser import ID_MENTION_PATTERN

_RANGE_SEPARATOR = r"[-~\N{EN DASH}\N{EM DASH}]|\.\.+|to|through"
# T003, T003-T005, T003-005
_ID_RANGE = re.compile(
    rf"({ID_MENTION_PATTERN})(?:\s*(?:{_RANGE_SEPARATOR})\s*({ID_MENTION_PATTERN})|-(\d{{3,9}}))?"
)
# T003 (the model)
_ANNOTATED_RANGE = rf"(?:{_ID_RANGE.pattern})(?: ?\((?![^()]*{ID_MENTION_PATTERN})[^()]*\))?"
# T003, T004 and T007 to T009
_ID_LIST = rf"{_ANNOTATED_RANGE}(?:(?:,\n\s*|[ ,+&/、]|and){{1,5}}+{_ANNOTATED_RANGE}){{0,200}}"
_DEPENDENCY_PHRASE = (
    r"depends?(?: on| upon)?|dependent on|dependenc(?:y|ies)|deps|prerequisites?"
    r"|requires|blocked by|(?<=\()after|依赖于?"
)
# T005 depends on T003; (after T003); T003 blocks T005
_STATEMENT = re.compile(
    rf"(?:(?P<subject>{_ID_LIST})(?P<gap>[\s:(]*))?(?P<denial>(?:not|n't|never|no longer|no) )?"
    rf"(?:{_DEPENDENCY_PHRASE}|(?P<blocks>\bblocks))[\s:\N{{FULLWIDTH COLON}}]*(?:tasks? |completion of )?"
    rf"(?P<object>{_ID_LIST})",
    re.IGNORECASE,
)
_PATH = re.compile(r"(?:[\w./\\@+-]|(?<=/)[\[(][\w.\[\]-]+[\])](?=/))+", re.ASCII)
_FILE_NAME = re.compile(r"(?!e\.g$|i\.e$).*\.[a-z][a-z\d]*|(docker|make|gem|proc|just)file|readme|license")


def extract_dependencies(
    text: str, ids: Collection[str], current_id: str | None
) -> Iterator[tuple[str, str]]:
    """Yield each (dependent, prerequisite) pair of task ids stated in `text`, expanding id lists against the
    known `ids`.

    `current_id` is the task that `text` belongs to, if any.
    """
    for match in _STATEMENT.finditer(re.sub(r"[*`]", "", text)):
        if match["denial"]:
            continue
        # The subject of "Extend T003 (depends on T004)" is the current task, not T003.
        is_parenthetical = current_id and match["gap"] != " "
        dependents = _expand_id_list(None if is_parenthetical else match["subject"], ids, current_id)
        prerequisites = _expand_id_list(match["object"], ids, current_id)
        if match["blocks"]:
            dependents, prerequisites = prerequisites, dependents
        yield from (
            (dependent, prerequisite)
            for dependent in dependents
            for prerequisite in prerequisites
            if dependent != prerequisite
        )


def _expand_id_list(phrase: str | None, ids: Collection[str], current_id: str | None) -> list[str]:
    if not phrase:
        return [current_id] if current_id else []
    task_ids = []
    for first_id, last_id, last_number in _ID_RANGE.findall(phrase):
        lower_bound, upper_bound = _get_sort_key(first_id), _get_sort_key(last_id or last_number or first_id)
        task_ids += (
            [task_id for task_id in ids if lower_bound <= _get_sort_key(task_id) <= upper_bound]
            if lower_bound < upper_bound
            else [first_id]
        )
    return task_ids


def _get_sort_key(task_id: str) -> tuple[int, str]:
    _, number, suffix = re.split(r"(\d+)", task_id, maxsplit=1)
    return int(number), suffix


def extract_file_paths(text: str) -> set[PurePosixPath]:
    """Return every token of `text` that could be a file path. A false positive only reduces parallelism."""
    tokens = (token.rstrip(".").replace("\\", "/").lstrip("/").lower() for token in _PATH.findall(text))
    paths = (PurePosixPath(token) for token in tokens if not token.endswith("/"))
    return {path for path in paths if _FILE_NAME.fullmatch(path.name)}


def can_be_same_file(first_path: PurePosixPath, second_path: PurePosixPath) -> bool:
    """Return whether `first_path` is a suffix of `second_path` or vice versa, as `models/user.py` is of
    `src/models/user.py`.
    """
    return all(
        first_part == second_part
        for first_part, second_part in zip(
            reversed(first_path.parts), reversed(second_path.parts), strict=False
        )
    )
