"""Lenient parser for Markdown front matter, which is often not valid YAML.

Each key is parsed separately, so that an invalid description cannot hide the `tools` key.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

from watchbill.parsing import limits
from watchbill.parsing.decoding import read_text
from watchbill.parsing.diagnostics import InvalidFilesError
from watchbill.parsing.yaml_parser import parse_yaml

_ANSI_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\(B)")
_BLOCK = re.compile(r"\A(\s*)---[^\S\n]*\n(.*?)^(?:-{3,}|\.\.\.)[^\S\n]*$", re.DOTALL | re.MULTILINE)
_KEY = re.compile(r"""["']?([A-Za-z][\w-]*)["']?\s*:(?!//)\s*(.*)""")
_CASE_INSENSITIVE_KEYS = ("name", "description", "tools", "model", "disallowedtools")
"""The keys that terminate a description even if capitalized.

Any other capitalized word is treated as the start of a sentence.
"""
_EXAMPLE_LABELS = ("user", "assistant", "context", "commentary", "example", "examples")


@dataclass(frozen=True, slots=True)
class FrontMatterField:
    key: str
    line: int
    raw_value: str
    """The unparsed text after the colon."""

    @property
    def name(self) -> str:
        return _normalize_key(self.key)

    @property
    def value(self) -> object:
        """The field's value parsed as YAML, or the raw text if the value is not valid YAML."""
        try:
            tree = parse_yaml(f"key: {self.raw_value}\n", "", limits.MAX_AGENT_BYTES)
        except InvalidFilesError:
            return self.raw_value.strip()
        # YAML would truncate the value at a #.
        if tree.diagnostics and self.name == "description":
            return self.raw_value.strip()
        (root,) = tree.roots
        return root["key"] if isinstance(root, dict) and len(root) == 1 else self.raw_value.strip()


def read_markdown(path: Path) -> str:
    """Return the text of `path` with normalized newlines and without ANSI escape sequences, which would hide
    a checkbox.
    """
    return re.sub(r"\r\n?", "\n", _ANSI_ESCAPE.sub("", read_text(path, limits.MAX_GRAPH_BYTES)))


def split_front_matter(text: str) -> tuple[list[FrontMatterField], str]:
    """Return the front matter fields of `text`, empty if it has none, and the body that follows them."""
    if not (block := _BLOCK.match(text)):
        return [], text
    raw_fields: list[tuple[str, int, list[str]]] = []
    for line_number, line in enumerate(dedent(block[2]).split("\n"), start=block[1].count("\n") + 2):
        in_description = bool(raw_fields) and _normalize_key(raw_fields[-1][0]) == "description"
        if (key := _KEY.match(line)) and not (in_description and _is_example_text(key[1])):
            raw_fields.append((key[1], line_number, [key[2]]))
        elif line.startswith("#"):
            continue
        elif raw_fields:
            raw_fields[-1][2].append(line)
        elif line.strip():
            raw_fields.append(("(none)", line_number, ["", line]))
    fields = [
        FrontMatterField(key, line_number, "\n".join(lines).rstrip())
        for key, line_number, lines in raw_fields
    ]
    return fields, text[block.end() :]


def _is_example_text(key: str) -> bool:
    """Return whether `key` starts a line of example text, such as `user: "Review this"`, instead of a
    field.
    """
    return key in _EXAMPLE_LABELS or (key[0].isupper() and _normalize_key(key) not in _CASE_INSENSITIVE_KEYS)


def _normalize_key(key: str) -> str:
    return re.sub("[-_]", "", key).lower()
