"""Workarounds for two cases that YAML parsers misread: text after ` #`, and plain scalars in flow
collections.
"""

import re

_AMBIGUOUS_COMMENT = re.compile(r"(?<![ \t])[ \t]+(#+[^\s#]\S{0,30})")
_NON_TEXT_SCALAR = re.compile(r"[\d.]+|([\d.]+(ms|[dhms]))+|true|false|on|off|yes|no|null")

# Colons and question marks that YAML 1.2 always parses as text. A colon after a quote or bracket is excluded,
# because it may be syntax: {"a":1}.
_PLAIN_COLON = re.compile(r""":(?=[^\s,\[\]{}])(?<!["'\]}]:)(?<!["'\]}] :)""")
_PLAIN_QUESTION_MARK = re.compile(r"\?(?:(?=\S)|(?<=[^\s\[{,]\?)|(?<=\w \?))")
_PRIVATE_USE = range(0xE000, 0xE040)


def find_ambiguous_comments(text: str) -> dict[int, str]:
    """Return each ` #word` in `text` that YAML may parse as a comment.

    Each key is the index at which the text before the comment ends.
    """
    return {match.start(): match[1] for match in _AMBIGUOUS_COMMENT.finditer(text)} if "#" in text else {}


def can_be_free_text(value: str) -> bool:
    return not _NON_TEXT_SCALAR.fullmatch(value)


def mask_indicators(text: str) -> tuple[str, dict[int, str]]:
    """Return `text` masked for the C parser, and the translation table that reverses the masking.

    The C parser predates YAML 1.2 and rejects `[npm run test:unit]`. Each colon and question mark that is
    plain text is replaced with one private-use character, which preserves all offsets.
    """
    lowercase_text = text.lower()  # An escape sequence could also produce a substitute character.
    unused_characters = (
        chr(code_point)
        for code_point in _PRIVATE_USE
        if chr(code_point) not in text and f"{code_point:x}" not in lowercase_text
    )
    translation_table = {}
    for (indicator, pattern), substitute in zip(
        ((":", _PLAIN_COLON), ("?", _PLAIN_QUESTION_MARK)), unused_characters, strict=False
    ):
        text, count = pattern.subn(substitute, text)
        if count:
            translation_table[ord(substitute)] = indicator
    return text, translation_table
