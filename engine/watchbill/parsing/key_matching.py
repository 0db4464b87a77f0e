"""Matching of equivalent key spellings, and suggestions for misspelled names."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice

from watchbill.formatting import MAX_QUOTED_LENGTH, format_list, quote_value

_MAX_CANDIDATE_COUNT = 500


def to_camel_case(name: str) -> str:
    first_word, *remaining_words = name.split("_")
    return first_word + "".join(word[:1].upper() + word[1:] for word in remaining_words)


def find_matching_key(key: object, keys: Collection[object]) -> object | None:
    """Return the element of `keys` that equals `key` in camelCase, in snake_case or with an `Ms` suffix, or
    None.
    """
    if key in keys:
        return key
    camel_key = to_camel_case(str(key))
    return next(
        (candidate for candidate in keys if to_camel_case(str(candidate)) in (camel_key, camel_key + "Ms")),
        None,
    )


def find_closest_match(name: str, names: Collection[str], *, min_similarity: float = 0.6) -> str | None:
    if len(name) > MAX_QUOTED_LENGTH:
        return None
    candidates: Iterable[str] = names
    if len(names) > _MAX_CANDIDATE_COUNT:  # A single typo leaves one half of the name intact.
        prefix, suffix = name[: len(name) // 2], name[len(name) // 2 :]
        similar_names = (
            candidate for candidate in names if candidate.startswith(prefix) or candidate.endswith(suffix)
        )
        candidates = islice(similar_names, _MAX_CANDIDATE_COUNT)
    names_by_casefold = {candidate.casefold(): candidate for candidate in candidates}
    matches = get_close_matches(name.casefold(), names_by_casefold, n=1, cutoff=min_similarity)
    return names_by_casefold[matches[0]] if matches else None


def suggest_correction(name: str, names: Collection[str]) -> str:
    """Return the remediation text for a `name` that is not in `names`."""
    if "," in name and all(part.strip() in names for part in name.split(",")):
        return f"write a list in brackets: [{name}]"
    if match := find_closest_match(name, names):
        return f"did you mean {quote_value(match)}?"
    return f"use one of {format_list(names)}" if names else "remove it"
