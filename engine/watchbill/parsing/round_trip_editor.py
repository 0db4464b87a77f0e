"""Round-trip editing of one key in a file's text, preserving comments, key order and line endings.

The rewrite functions take `keys`, the path to the value, and `value`, its new YAML text or None to remove it.
"""

import io
import json
import re
from collections.abc import Callable, MutableMapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import YAMLError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.util import load_yaml_guess_indent

from watchbill.errors import RequestError
from watchbill.formatting import quote_value
from watchbill.parsing import limits
from watchbill.parsing.diagnostics import InvalidFilesError
from watchbill.parsing.key_matching import find_matching_key, to_camel_case
from watchbill.parsing.yaml_parser import parse_yaml

_MutableData = MutableMapping[Any, Any]
_NUMBER_OR_BOOLEAN = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?|true|false")


class _StringResolver(VersionedResolver):
    """A resolver that treats every scalar as a string, so that `null`, `1.10` and an empty value round-trip
    unchanged.
    """

    @property
    def versioned_resolver(self) -> dict[str, object]:
        return {}


def to_yaml(value: object) -> str:
    """Serialize the JSON-compatible `value` as flow-style YAML, the format that the rewrite functions
    accept.
    """
    yaml, output = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = True
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(value, output)
    return output.getvalue()


def rewrite_json(text: str, keys: Sequence[str], value: str | None) -> str:
    data = json.loads(text.strip() or "{}", parse_float=_parse_json_scalar)
    _apply_edit(data, keys, value, _parse_json_value)
    return _restore_line_endings(text, json.dumps(data, indent=2, ensure_ascii=False) + "\n")


def rewrite_yaml(text: str, keys: Sequence[str], value: str | None) -> str:
    normalized_text = text.replace("\r\n", "\n")
    yaml = YAML()
    yaml.Resolver = _StringResolver
    yaml.preserve_quotes = True
    yaml.width = 1_000_000
    try:
        data, indent, dash_offset = load_yaml_guess_indent(normalized_text, yaml=yaml)
    except YAMLError:
        raise RequestError(
            "NOT_EDITABLE", "the file cannot be rewritten losslessly; edit it manually"
        ) from None
    # ruamel guesses only how lists are indented. A mapping's indent is that of the first nested key.
    nested_key_match = re.search(
        r"^[^\s#].*:.*\n(?: *(?:#.*)?\n)*+( +)[^\s#-]", normalized_text, re.MULTILINE
    )
    yaml.indent(
        mapping=len(nested_key_match[1]) if nested_key_match else 2,
        sequence=indent if dash_offset else 2,
        offset=dash_offset or 0,
    )
    data = data or {}
    _apply_edit(data, keys, value, yaml.load)
    output = io.StringIO()
    if data:
        yaml.dump(data, output)
    return _restore_line_endings(text, _restore_comments(normalized_text, output.getvalue()))


def _parse_json_value(text: str) -> object:
    def convert_value(value: object) -> object:
        if isinstance(value, dict):
            return {key: convert_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [convert_value(item) for item in value]
        return _parse_json_scalar(value) if isinstance(value, str) else value

    return convert_value(next(iter(parse_yaml(text, "", limits.MAX_SETTINGS_BYTES).roots), None))


def _parse_json_scalar(raw_text: str) -> object:
    """Return `raw_text` as a number or boolean if that round-trips through JSON, else unchanged: `1.10` must
    not become `1.1`.
    """
    if _NUMBER_OR_BOOLEAN.fullmatch(raw_text) and json.dumps(value := json.loads(raw_text)) == raw_text:
        return value
    return raw_text


def _apply_edit(
    data: _MutableData, keys: Sequence[str], value: str | None, parse_value: Callable[[str], object]
) -> None:
    if value is None:
        _unset_key(data, keys)
        return
    try:
        parsed_value = parse_value(value)
    except (YAMLError, ValueError, InvalidFilesError):
        raise RequestError(
            "SYNTAX", f"{quote_value(value)} is not a YAML value; put it in 'single quotes'"
        ) from None
    _set_key(data, keys, parsed_value)


def _set_key(mapping: _MutableData, keys: Sequence[str], value: object) -> None:
    key, *remaining_keys = keys
    actual_key = _find_existing_key(key, mapping) or key
    if remaining_keys:
        if not isinstance(mapping.get(actual_key), MutableMapping):
            mapping[actual_key] = {}
        _set_key(_require_unanchored_mapping(key, mapping[actual_key]), remaining_keys, value)
    elif to_camel_case(str(actual_key)) == to_camel_case(key):
        mapping[actual_key] = value
    # For example `idleTimeoutMs` to `idleTimeout`: the old key implies a different unit.
    else:
        del mapping[actual_key]
        mapping[key] = value


def _unset_key(mapping: _MutableData, keys: Sequence[str]) -> None:
    """Remove the entry at `keys` from `mapping`, and any parent mapping that becomes empty."""
    key, *remaining_keys = keys
    if (actual_key := _find_existing_key(key, mapping)) is None:
        return
    if remaining_keys and isinstance(mapping[actual_key], MutableMapping):
        _unset_key(_require_unanchored_mapping(key, mapping[actual_key]), remaining_keys)
    if not remaining_keys or mapping[actual_key] == {}:
        del mapping[actual_key]


def _find_existing_key(key: str, mapping: _MutableData) -> object | None:
    return find_matching_key(key, mapping) or find_matching_key(
        to_camel_case(key).removesuffix("Ms"), mapping
    )


def _require_unanchored_mapping(key: str, mapping: _MutableData) -> _MutableData:
    """Return `mapping`, the value of `key`, or raise `NOT_EDITABLE` if `mapping` has a YAML anchor, because
    an edit would also change its aliases.
    """
    if isinstance(mapping, CommentedMap) and mapping.anchor.value:
        raise RequestError(
            "NOT_EDITABLE", f"{quote_value(key)} is shared through a YAML anchor; edit the file manually"
        )
    return mapping


def _restore_comments(old_text: str, new_text: str) -> str:
    """Return `new_text` with the comment lines of `old_text` that ruamel dropped.

    ruamel attaches a comment to the preceding key, and drops it if that key is removed or there is none.
    """
    old_lines, new_lines = old_text.splitlines(keepends=True), new_text.splitlines(keepends=True)
    retained_lines = {line.strip() for line in new_lines}
    lines = []
    for _, start, end, new_start, new_end in SequenceMatcher(
        None, old_lines, new_lines, autojunk=False
    ).get_opcodes():
        comments = (line for line in old_lines[start:end] if line.lstrip().startswith("#"))
        lines += [line.rstrip("\n") + "\n" for line in comments if line.strip() not in retained_lines]
        lines += new_lines[new_start:new_end]
    return "".join(lines)


def _restore_line_endings(original_text: str, text: str) -> str:
    return text.replace("\n", "\r\n") if "\r\n" in original_text else text
