"""YAML parser that builds a tree from the events of ruamel.yaml's C parser."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.cyaml import CParser  # type: ignore[attr-defined]
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from watchbill.formatting import quote_value
from watchbill.parsing import limits
from watchbill.parsing.diagnostics import Diagnostic, build_file_error
from watchbill.parsing.tree_builder import BLANK, LITERAL_PATTERN, MERGE, TreeBuilder
from watchbill.parsing.yaml_workarounds import can_be_free_text, find_ambiguous_comments, mask_indicators

_SPECIAL_SCALARS: dict[str, object] = {
    "": BLANK,
    "~": None,
    "null": None,
    "Null": None,
    "NULL": None,
    "<<": MERGE,
}
_QUOTING_HINT = "put the value in 'single quotes'"


def parse_yaml(text: str, file: str, max_bytes: int) -> TreeBuilder:
    """Parse `text`, the content of `file`, and return the populated `TreeBuilder`.

    `max_bytes` limits the size after alias expansion.
    """
    try:
        builder = _parse_with_fallback(text, file, max_bytes)
    except MarkedYAMLError as error:
        lines = text.splitlines() or [""]
        # The parser detects an unclosed quote or bracket far from its opening position.
        is_unclosed = error.context_mark and re.search("quoted|a flow|simple key", error.context or "")
        line = min((error.context_mark if is_unclosed else error.problem_mark).line, len(lines) - 1)
        description = " ".join(part for part in (error.problem, error.context) if part)
        raise build_file_error(
            file,
            line + 1,
            "SYNTAX",
            f"{description}; {_suggest_syntax_fix(description, lines[line], lines[max(line - 1, 0)])}",
        ) from None
    except ReaderError as error:
        # The C parser counts bytes, and the pure-Python one characters.
        preceding_bytes = (
            mask_indicators(text)[0].encode()[: error.position]
            if error.encoding == "?"
            else text[: error.position].encode()
        )
        line = preceding_bytes.count(b"\n") + 1
        raise build_file_error(
            file, line, "SYNTAX", f"{error.reason}; remove the invisible character"
        ) from None
    except (ValueError, OverflowError):  # The parsers report no position for these errors.
        raise build_file_error(
            file, 1, "SYNTAX", f"a value contains a malformed tag or escape; {_QUOTING_HINT}"
        ) from None
    builder.roots[:] = [root for root in builder.roots if root is not BLANK]
    return builder


def _parse_with_fallback(text: str, file: str, max_bytes: int) -> TreeBuilder:
    masked_text, unmask_table = mask_indicators(text)
    try:
        return _build_tree(
            iter(CParser(masked_text).get_event, None), text, TreeBuilder(file), max_bytes, unmask_table
        )
    except MarkedYAMLError as error:
        # `mask_indicators` cannot detect that the colon in `[echo "a":b]` is text. The pure-Python parser
        # can, but is ten times slower.
        if "unexpected ':'" not in error.problem and not text.startswith("?", error.problem_mark.index):
            raise
    return _build_tree(YAML(typ="base", pure=True).parse(text), text, TreeBuilder(file), max_bytes, {})


def _build_tree(
    parser_events: Iterable[Any],
    text: str,
    builder: TreeBuilder,
    max_bytes: int,
    unmask_table: Mapping[int, str],
) -> TreeBuilder:
    """Add the values in `parser_events`, which were parsed from `text`, to `builder`, and return `builder`.

    `max_bytes` limits the size after alias expansion, and `unmask_table` restores the masked characters in
    scalars. The loop is not split into functions, because it runs once per value of a graph.
    """
    comments = find_ambiguous_comments(text)
    expanded_size = 0  # The size of the input so far, with aliases expanded.
    anchors: dict[str, tuple[object, int, bool]] = {}  # Value, size and quoting, by anchor name.
    # Anchor, container, and size at its start.
    open_containers: list[tuple[str | None, object, int]] = []
    for event in parser_events:
        event_type = type(event)
        line = event.start_mark.line + 1
        if event_type is events.ScalarEvent:
            value = raw_text = event.value
            if unmask_table and not raw_text.isascii():
                value = raw_text = raw_text.translate(unmask_table)
            if (
                comments
                and not event.style
                and event.end_mark.index in comments
                and (raw_text or open_containers)
            ):
                _check_ambiguous_comment(
                    raw_text, comments[event.end_mark.index], builder, event.end_mark.line + 1
                )
            expanded_size += len(value) + 1
            if event.ctag is not None:
                _check_tag(str(event.ctag), builder, line)
            elif value in _SPECIAL_SCALARS and not event.style and (value != "<<" or builder.expects_key):
                value = _SPECIAL_SCALARS[value]
            if is_quoted := bool((event.style or event.ctag) and LITERAL_PATTERN.fullmatch(raw_text)):
                builder.mark_quoted()
            if event.anchor:
                anchors[event.anchor] = (raw_text if value is MERGE else value, len(raw_text) + 1, is_quoted)
            if builder.roots and not open_containers and value is not BLANK:
                _check_single_document(builder, line)
            builder.add_value(value, line)
        elif event_type is events.MappingStartEvent or event_type is events.SequenceStartEvent:
            container: dict[object, object] | list[object] = (
                {} if event_type is events.MappingStartEvent else []
            )
            if event.ctag is not None:
                _check_tag(str(event.ctag), builder, line)
            if not open_containers:
                _check_single_document(builder, line)
            if (
                len(open_containers) < 2
                and event_type is events.SequenceStartEvent
                and _exceeds_task_limit(text, event.end_mark.index)
            ):
                raise builder.build_task_limit_error(line)
            open_containers.append((event.anchor, container, expanded_size))
            expanded_size += 1
            builder.open_container(container, line)
        elif event_type is events.MappingEndEvent or event_type is events.SequenceEndEvent:
            builder.close_container()
            anchor, closed_container, size_before = open_containers.pop()
            if anchor:  # Registered at the end, so that a container cannot contain itself.
                anchors[anchor] = (closed_container, expanded_size - size_before, False)
        elif event_type is events.AliasEvent:
            if event.anchor not in anchors:
                message = f"*{event.anchor} names no earlier anchor; if it is text, {_QUOTING_HINT}"
                raise builder.build_error(line, "SYNTAX", message)
            value, anchor_size, is_quoted = anchors[event.anchor]
            if is_quoted:
                builder.mark_quoted()
            expanded_size += anchor_size
            if expanded_size > max_bytes:
                message = f"aliases expand past the limit of {limits.format_size(max_bytes)}; use fewer"
                raise builder.build_error(line, "ALIASES_TOO_LARGE", message)
            builder.add_value(value, line)
    builder.expanded_size = expanded_size
    return builder


def _check_tag(tag: str, builder: TreeBuilder, line: int) -> None:
    """Raise an `InvalidFilesError` from `builder` at `line` for any `tag` other than `str`, `seq` and `map`.

    Ignoring the tag would invert the command `! grep x`.
    """
    if tag not in ("tag:yaml.org,2002:str", "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map"):
        raise builder.build_error(line, "SYNTAX", f"YAML reads a leading ! as a tag; {_QUOTING_HINT}")


def _check_ambiguous_comment(value: str, comment: str, builder: TreeBuilder, line: int) -> None:
    """Add a diagnostic at `line` to `builder` if `comment` may be part of `value`: `Fix issue #12` would
    otherwise be silently truncated.
    """
    if can_be_free_text(value):
        description = f"YAML drops everything from {quote_value(comment)} on as a comment"
        remediation = f"to keep it, {_QUOTING_HINT}; if it is a comment, put a space after the #"
        builder.diagnostics.append(
            Diagnostic(builder.file, line, "AMBIGUOUS_COMMENT", f"{description}; {remediation}")
        )


def _check_single_document(builder: TreeBuilder, line: int) -> None:
    if any(root is not BLANK for root in builder.roots):
        raise builder.build_error(
            line, "SYNTAX", "the file contains a second document; remove the --- or split the file"
        )


def _exceeds_task_limit(text: str, start: int) -> bool:
    """Return whether the block list at offset `start` in `text` has more than `MAX_TASK_COUNT` items.

    Counting dashes is much faster than parsing.
    """
    if len(text) - start < 2 * limits.MAX_TASK_COUNT:
        return False
    indent = text[text.rfind("\n", 0, start) + 1 : start].removesuffix("-")
    if indent.strip(" "):
        return False
    next_key = re.compile(r"\n[^\s#-]").search(text, start)
    return text.count(f"\n{indent}- ", start, next_key.start() if next_key else None) >= limits.MAX_TASK_COUNT


def _suggest_syntax_fix(description: str, line: str, previous_line: str) -> str:
    if "\t" in line:
        return "use spaces in place of the tab"
    if line.startswith("```"):
        return "remove the Markdown fence"
    if re.search(r"(?m)(^ *-?|:)[^\S \t\n]", f"{previous_line}\n{line}"):
        return "a space on this line or the one above is not a plain space, so retype it"
    if "mapping values" in description:
        return f"if the text contains a colon, {_QUOTING_HINT}; otherwise check the indentation"
    if "escape" in description or "hexdecimal" in description:
        return f"to keep a backslash, {_QUOTING_HINT}"
    if "quoted scalar" in description:
        return "close the quote"
    if "flow" in description:
        return f"close the bracket and separate items with commas, or {_QUOTING_HINT}"
    if "simple key" in description:
        return "write `key: value`, with a space after the colon"
    return f"check the indentation, or {_QUOTING_HINT}"
