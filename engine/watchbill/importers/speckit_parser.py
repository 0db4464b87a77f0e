"""Parses spec-kit's tasks.md into tasks, their phases and the surrounding text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from textwrap import dedent
from typing import NamedTuple

from watchbill.formatting import format_list, quote_value
from watchbill.importers.draft import Diagnostics

# T001, T-12, T012a, T012.1
_ID_PATTERN = r"T-?\d{1,9}(?:[A-Za-z]{1,2}\d?)?(?:[.-](?:\d{1,2}|[a-z])(?![A-Za-z0-9]))*(?![A-Za-z0-9])"
ID_MENTION_PATTERN = rf"(?<![A-Za-z0-9]){_ID_PATTERN}"

# `- [x]` or `1. [ ]`, but neither the tag [P] nor a link
_CHECKBOX_PATTERN = r"(?:[-*+•]|\d+[.)])?\s*\[\s*(?P<box>[^\]P]?)\ufe0f?\s*\](?!\()"
# `[P] [US1] **T001**: text`
_TASK_LABEL_PATTERN = (
    rf"(?P<tags>(?:\W*\[\w+\])*?)\W*?(?:Task )?(?P<id>{_ID_PATTERN})[*_`\]]*[:.]?[*_]*(?P<text>.*)"
)
_CHECKBOX = re.compile(rf"\s*{_CHECKBOX_PATTERN}")
_CHECKBOX_TASK = re.compile(rf"\s*(?:#+\s*)?{_CHECKBOX_PATTERN}[\s_]*{_TASK_LABEL_PATTERN}")
_HEADING_TASK = re.compile(rf"#+\s(?P<box>\s*✅)?{_TASK_LABEL_PATTERN}")
_HEADING = re.compile(r" {0,3}(#{1,6})\s+(.*)")
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})")
_COMMENT = re.compile(r"^[^\S\n]*<!--.*?-->", re.DOTALL | re.MULTILINE)
_PHASE = re.compile(r"\W*(\w+ )?phase\b", re.IGNORECASE)
# The section that explains the notation. Its examples are not tasks.
_LEGEND = re.compile(r"\W*(\w+ )?(format|legend)\W*(:|$)", re.IGNORECASE)
_CHECK_MARKS = ("x", "X", "✓", "✔", "✅")


class _Line(NamedTuple):
    number: int
    text: str
    is_code: bool


@dataclass(frozen=True, slots=True)
class Section:
    line: int
    level: int
    title: str
    body_lines: list[str] = field(default_factory=list)
    """The section's lines that belong to no task or subsection."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ChecklistItem:
    id: str
    line: int
    mark: str
    """The text between the brackets of the checkbox."""
    parallel: bool
    headline: str
    phase: Section
    section: Section
    """The nearest heading, which may be the phase's."""
    continuation_lines: list[str] = field(default_factory=list)

    @property
    def is_checked(self) -> bool:
        return self.mark in _CHECK_MARKS

    @property
    def is_deferred(self) -> bool:
        return self.mark == "-"

    @property
    def text(self) -> str:
        return "\n".join((self.headline, dedent("\n".join(self.continuation_lines)))).strip()


@dataclass(frozen=True, slots=True)
class Checklist:
    items: list[ChecklistItem]
    text_lines: list[tuple[int, str]]
    """The line number and text of each line outside tasks and code blocks."""


def has_tasks(text: str) -> bool:
    return any(_CHECKBOX_TASK.match(line) for line in text.split("\n"))


def parse_checklist(text: str, diagnostics: Diagnostics) -> Checklist:
    """Parse `text` into a `Checklist`, adding notes and errors to `diagnostics`.

    Tasks are the checkboxes with an id or, if there are none, the headings with an id.
    """
    lines = list(_scan_lines(text, diagnostics))
    has_checkboxes = any(_CHECKBOX_TASK.match(line) for _, line, is_code in lines if not is_code)
    checklist, sections = Checklist([], []), [Section(0, 0, "")]
    item, item_indent = None, 0
    for line_number, line, is_code in lines:
        indent = len(line) - len(line.lstrip())
        heading = None if is_code else _HEADING.match(line)
        task = None if is_code else (_CHECKBOX_TASK if has_checkboxes else _HEADING_TASK).match(line)
        if task and not (_LEGEND.match(sections[-1].title) or "[P?]" in line):
            # A heading task extends to the next heading, regardless of indentation.
            item, item_indent = (
                _build_item(task, line_number, sections, diagnostics),
                -1 if heading else indent,
            )
            checklist.items.append(item)
        elif heading:
            level, item = len(heading[1]), None
            sections = [section for section in sections if section.level < level]
            sections.append(Section(line_number, level, heading[2].strip("# ")))
        elif item and (indent > item_indent or not line or is_code or _is_lazy_continuation(item, line)):
            item.continuation_lines.append(line)
        else:
            item = None
            sections[-1].body_lines.append(line)
            if not is_code:
                checklist.text_lines.append((line_number, line))
    _report_checkboxes_without_id(checklist.text_lines, diagnostics)
    _report_unknown_ids(lines, {item.id for item in checklist.items}, diagnostics)
    return checklist


def _report_checkboxes_without_id(text_lines: list[tuple[int, str]], diagnostics: Diagnostics) -> None:
    """Add one note to `diagnostics` for each group of consecutive checkboxes without an id in
    `text_lines`.
    """
    checkbox_lines = {line_number: line.strip() for line_number, line in text_lines if _CHECKBOX.match(line)}
    for line_number, line in checkbox_lines.items():
        if line_number - 1 not in checkbox_lines:
            continuation_note = " and the following checkboxes" if line_number + 1 in checkbox_lines else ""
            diagnostics.report_dropped(
                line_number, f"the checkbox{continuation_note}, not recognized as a task: {quote_value(line)}"
            )


def _report_unknown_ids(lines: list[_Line], ids: set[str], diagnostics: Diagnostics) -> None:
    """Add a note to `diagnostics` for ids that `lines` mention but `ids` lacks, so that a task in an
    unrecognized layout is not silently dropped.
    """
    unknown_ids: dict[str, int] = {}
    for line_number, line, is_code in lines:
        for name in () if is_code else re.findall(ID_MENTION_PATTERN, line):
            if name not in ids:
                unknown_ids.setdefault(name, line_number)
    if unknown_ids:
        diagnostics.report_dropped(
            min(unknown_ids.values()),
            f"ids that are mentioned, but are not tasks: {format_list(unknown_ids)}",
        )


def _scan_lines(text: str, diagnostics: Diagnostics) -> Iterator[_Line]:
    """Yield the numbered lines of `text` with HTML comments removed, marking those inside a code fence.

    A code fence that contains task checkboxes is reported to `diagnostics`.
    """
    fence, fence_line, hides_tasks = "", 0, False
    uncommented_text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    for line_number, line in enumerate(uncommented_text.split("\n"), start=1):
        fence_match = _FENCE.match(line)
        yield _Line(line_number, line.rstrip(), is_code=bool(fence or fence_match))
        if fence_match and not fence:
            fence, fence_line, hides_tasks = fence_match[1], line_number, False
        elif fence_match and fence_match[1].startswith(fence) and line.strip() == fence_match[1]:
            fence = ""
        elif fence and not hides_tasks and _CHECKBOX_TASK.match(line):
            hides_tasks = True
            diagnostics.report_dropped(
                line_number, f"the checkboxes in the code fence that opens on line {fence_line}"
            )
    if fence and hides_tasks:
        diagnostics.add_error(
            fence_line, "SYNTAX", "the code fence is unclosed and hides the tasks below; close the fence"
        )


def _is_lazy_continuation(item: ChecklistItem, line: str) -> bool:
    """Return whether `line` continues the paragraph of `item`, which Markdown allows without indentation."""
    return item.continuation_lines[-1:] != [""] and not re.match(r"\s*([-*+>|]|\d+[.)]|\[.?\])", line)


def _build_item(
    match: re.Match[str], line_number: int, sections: list[Section], diagnostics: Diagnostics
) -> ChecklistItem:
    mark, text = (match["box"] or "").strip(), match["text"].strip()
    if match.re is _HEADING_TASK and (check_mark := re.search(r"\[[xX]\]|✅", match[0])):
        mark, text = "x", text.replace(check_mark[0], "").strip()
    if "~~" in match.string[: match.start("id")] and mark not in _CHECK_MARKS:
        mark = "x"
        diagnostics.report_assumption(
            line_number, f"{match['id']} is struck out, so it is marked done and does not run"
        )
    if mark == "-":
        diagnostics.report_assumption(
            line_number, f"{match['id']} is marked [-], so it runs only once an operator approves"
        )
    elif mark and mark not in _CHECK_MARKS:
        diagnostics.report_assumption(
            line_number, f"{match['id']} is marked [{mark}], which is not a check mark, so it runs"
        )
    if text.count("**") % 2:  # The bold span started before the id.
        text = text.replace("**", "", 1)
    subsections = [section for section in sections if section.level > 1]
    phases = [section for section in (*subsections, *sections) if _PHASE.match(section.title)]
    return ChecklistItem(
        id=match["id"],
        line=line_number,
        mark=mark,
        parallel="[P]" in match["tags"] + text,
        headline=re.sub(r"[*`]*\[P\][*`]*\s*", "", text, count=1).lstrip("-:\N{EN DASH}\N{EM DASH} "),
        phase=(phases or subsections or sections[-1:])[0],
        section=sections[-1],
    )
