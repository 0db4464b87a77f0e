"""The error reference lists a code however the source refers to it."""

from enum import StrEnum

import pytest

from docs import codes


@pytest.fixture
def message_collector(tmp_path, monkeypatch):
    """A function that returns the messages by code in a source text, without Watchbill's own codes."""
    monkeypatch.setattr(codes, "EXPLAINED", {})
    for name in ("FailureCode", "KillReason"):
        monkeypatch.setattr(codes, name, StrEnum(name, []))
    (tmp_path / "names.py").write_text('FAR = "TOO_LATE"')

    def collect_messages(text):
        (tmp_path / "using.py").write_text(text)
        return {code: entry.messages for code, entry in codes.collect_codes(tmp_path).items()}

    return collect_messages


@pytest.mark.parametrize(
    ("preamble", "code"),
    [
        ('_NEAR = "TOO_LATE"', "_NEAR"),
        ('NEAR: Final = "TOO_LATE"', "NEAR"),
        ("from names import FAR", "FAR"),
        ("import names", "names.FAR"),
        ("code = names.FAR if late else FAR", "code"),
    ],
)
def test_a_code_passed_as_a_variable_is_listed(message_collector, preamble, code):
    assert message_collector(f'{preamble}\nRequestError({code}, "come earlier")') == {
        "TOO_LATE": ["come earlier"]
    }


@pytest.mark.parametrize("call_source", ["RequestError(FAR, why)", 'RequestError(UNTRACED, "come earlier")'])
def test_an_unresolvable_code_constant_fails_the_generator(message_collector, call_source):
    with pytest.raises(AssertionError, match=r"TOO_LATE|UNTRACED"):
        message_collector(call_source)
