"""JSON parser. The standard library validates the syntax, and a token scan adds line numbers."""

import json
import re

from watchbill.parsing import limits
from watchbill.parsing.tree_builder import LITERAL_PATTERN, TreeBuilder

_TOKEN_PATTERN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|[\[\]{}\n]|[^\s\[\]{}",:]+')


def parse_json(text: str, file: str) -> TreeBuilder:
    builder = TreeBuilder(file)
    if not text.strip():
        return builder
    _validate_syntax(text, builder)
    builder.expanded_size = len(text)
    line = 1
    for match in _TOKEN_PATTERN.finditer(text):
        token = match[0]
        if token[0] == '"':
            value = json.loads(token) if "\\" in token else token[1:-1]
            if LITERAL_PATTERN.fullmatch(value):
                builder.mark_quoted()
            builder.add_value(value, line)
        elif token == "\n":
            line += 1
        elif token in "{[":
            builder.open_container({} if token == "{" else [], line)
        elif token in "}]":
            builder.close_container()
        else:
            builder.add_value(None if token == "null" else token, line)
    return builder


def _validate_syntax(text: str, builder: TreeBuilder) -> None:
    try:
        data = json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        remediation = (
            "JSON needs double quotes and doubled backslashes, and allows no comment or trailing comma"
        )
        if text.startswith("```", error.pos):
            remediation = "remove the Markdown fence"
        message = f"{error.msg.removesuffix(' at')} at column {error.colno}; {remediation}"
        raise builder.build_error(error.lineno, "SYNTAX", message) from None
    except RecursionError:
        raise builder.build_nesting_error(1) from None
    members = data.values() if isinstance(data, dict) else [data]
    if any(isinstance(member, list) and len(member) > limits.MAX_TASK_COUNT for member in members):
        raise builder.build_task_limit_error(1)
