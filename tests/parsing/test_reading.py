import json
import os
from pathlib import Path

import pytest

from tests.catalog.projects import capture_diagnostics, get_lines_and_codes
from watchbill.parsing import limits, yaml_parser
from watchbill.parsing.cycles import find_cycles
from watchbill.parsing.document import Document
from watchbill.parsing.scalar_types import InvalidValueError, Milliseconds, format_duration, parse_duration


def parse_document(text, name="file.yaml"):
    return Document.from_text(text, Path(name), limits.MAX_GRAPH_BYTES)


def test_scalars_keep_their_source_text():
    assert parse_document("[1.10, 007, no, 0x1F, 2027-01-02, 1:30, 'null', null]").data == [
        *("1.10", "007", "no", "0x1F", "2027-01-02", "1:30", "null", None)
    ]
    assert parse_document('[1.10, 7, "\\ud83d\\ude00", "a\\"b", null]', "f.json").data == [
        "1.10",
        "7",
        "😀",
        'a"b',
        None,
    ]


@pytest.mark.parametrize(
    ("name", "text"), [("f.yaml", "a: 1\nb: [x]\nb: [y]\n"), ("f.json", '{"a": 1,\n\t"b": [],\n\t"b": []}')]
)
def test_a_duplicate_key_names_both_lines(name, text):
    [diagnostic] = parse_document(text, name).errors
    assert (diagnostic.line, diagnostic.code) == (3, "DUPLICATE_KEY")
    assert "line 2" in diagnostic.message


def test_anchors_and_merge_keys_resolve_and_explicit_keys_take_precedence():
    assert parse_document("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: <<").data == {
        "a": {"x": "1", "y": "2"},
        "b": {"x": "1", "y": "3"},
        "c": "<<",
    }


def test_colons_and_question_marks_need_neither_quotes_nor_the_slow_parser(monkeypatch):
    monkeypatch.delattr(yaml_parser, "YAML")
    assert parse_document("a: [npm run test:unit]\nb: {model: llama3:8b}").data == {
        "a": ["npm run test:unit"],
        "b": {"model": "llama3:8b"},
    }
    assert parse_document("[Is it fast?, ls a?.txt]").data == ["Is it fast?", "ls a?.txt"]


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ('{"a":b:c, "d" :e}', {"a": "b:c", "d": "e"}),
        ('[echo "a":b]', ['echo "a":b']),
        ('[a:b, "\\uE000", \ue001, ?x, a ? b]', ["a:b", "\ue000", "\ue001", "?x", "a ? b"]),
        ("? a:b\n: &x |\n  c:d?\ne: *x", {"a:b": "c:d?\n", "e": "c:d?\n"}),
    ],
)
def test_colons_and_question_marks_keep_their_meaning(text, data):
    assert parse_document(text).data == data


@pytest.mark.parametrize(
    "text",
    [
        "title: Fix issue #12 in parser",
        "instructions: Work on channel #dev only. Never push.",
        "title: #12 is broken",
        "criteria: [Closes #12\r\n  ]",
        "run: echo é:😀\t#x",
    ],
)
def test_text_truncated_by_a_comment_is_an_error(text):
    assert get_lines_and_codes(parse_document(f"é: 😀\r\n{text}\r\n").errors) == [(2, "AMBIGUOUS_COMMENT")]


def test_a_comment_that_truncates_no_text_is_accepted():
    text = "#top\na: C# x # why\nb: 'c #1' #why\nc: 5 #usd\nd: #list\n  - e ## why\nf: |\n  g #2\n"
    assert (parse_document(text).errors, parse_document(text).data["f"]) == ([], "g #2\n")


def test_document_markers_around_one_document_are_accepted():
    assert parse_document("---\na: 1\n---\n").data == {"a": "1"}


@pytest.mark.parametrize(
    ("text", "line", "remediation"),
    [
        ("a: 1\nb: Does this: that\n", 2, "colon"),
        ("a:\n\tb: 1\n", 2, "tab"),
        ("a: 1\nb: 'open\nc: 2\nd: 3\n", 2, "close the quote"),
        ("a: [1, 2\nb: 3\nc: 4\n", 1, "close the bracket"),
        ('a: "C:\\Users\\me"\n', 1, "backslash"),
        ("a: 1\nb: {{ inputs.x }}\n", 2, "quotes"),
        ("a: 1\nrun: ! grep x\n", 2, "quotes"),
        ("a:\n  - b\n\t- c\n", 3, "tab"),
        ("a:\xa01\nb: 2\n", 2, "plain space"),
        ("```yaml\na: 1\n```\n", 1, "Markdown"),
        ("a: *.py\n", 1, "quotes"),
        ("a: &a [*a]\n", 1, "anchor"),
        ("a: 1\n---\nb: 2\n", 3, "second document"),
        ("a: é\nb: \x07\n", 2, "invisible"),
        ("a: b:c:d:e:f:g\nb: \x07\n\n\n\n\n", 2, "invisible"),
    ],
)
def test_a_syntax_error_reports_its_line_and_remediation(text, line, remediation):
    [diagnostic] = capture_diagnostics(parse_document, text)
    assert (diagnostic.line, diagnostic.code) == (line, "SYNTAX")
    assert remediation in diagnostic.message


def test_a_json_syntax_error_reports_its_line():
    assert get_lines_and_codes(capture_diagnostics(parse_document, '{\n"a": 1\n"b": 2}', "f.json")) == [
        (3, "SYNTAX")
    ]


@pytest.mark.parametrize("name", ["f.yaml", "f.json"])
def test_nesting_is_limited(name):
    assert parse_document("[" * 64 + "]" * 64, name).errors == []
    for depth in (65, 100_000):
        assert get_lines_and_codes(capture_diagnostics(parse_document, "[" * depth + "]" * depth, name)) == [
            (1, "TOO_DEEP")
        ]


def test_aliases_may_not_expand_past_the_size_limit():
    levels = ["a0: &a0 [lol]", *(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]" for n in range(1, 30))]
    assert [diagnostic.code for diagnostic in capture_diagnostics(parse_document, "\n".join(levels))] == [
        "ALIASES_TOO_LARGE"
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("f.yaml", lambda count: "tasks:\n" + "  - id: a\n" * count + "other:\n  - b\n"),
        ("f.yaml", lambda count: "tasks:\n" + "- id: a\n" * count),
        ("f.yaml", lambda count: "[" + "{}," * count + "]"),
        ("f.json", lambda count: json.dumps({"tasks": [{}] * count})),
    ],
)
def test_the_number_of_tasks_is_limited_exactly(monkeypatch, name, text):
    monkeypatch.setattr(limits, "MAX_TASK_COUNT", 10)
    assert parse_document(text(10), name).errors == []
    assert [diagnostic.code for diagnostic in capture_diagnostics(parse_document, text(11), name)] == [
        "TOO_MANY_TASKS"
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"a: 1\nb: caf\xe9\n", (2, "BAD_ENCODING")),
        ("a: 1\n".encode("utf-16"), (1, "BAD_ENCODING")),
        ("a: 1\n".encode("utf-16-le"), (1, "BAD_ENCODING")),
        (b"#" * 2049, (1, "TOO_LARGE")),
    ],
)
def test_an_undecodable_or_oversized_file_is_rejected_with_its_code(tmp_path, content, expected):
    (tmp_path / "f.yaml").write_bytes(content)
    assert get_lines_and_codes(capture_diagnostics(Document.from_file, tmp_path / "f.yaml", 2048)) == [
        expected
    ]


def test_a_non_regular_file_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe.yaml")
    for path in (tmp_path / "pipe.yaml", tmp_path / "absent.yaml", tmp_path):
        assert get_lines_and_codes(capture_diagnostics(Document.from_file, path, 2048)) == [
            (None, "UNREADABLE")
        ]


@pytest.mark.parametrize(
    ("text", "total_seconds"), [("1m30s", 90), ("4m", 240), ("1h30m", 5400), ("250ms", 0.25)]
)
def test_durations_round_trip(text, total_seconds):
    assert parse_duration(text) == parse_duration(Milliseconds(total_seconds * 1000)) == total_seconds
    assert format_duration(total_seconds) == text


@pytest.mark.parametrize(
    "value", ["90", 90, "1h30", "-4m", "0s", "soon", "1,5h", "400d", Milliseconds("4m"), []]
)
def test_an_invalid_duration_is_rejected(value):
    with pytest.raises(InvalidValueError):
        parse_duration(value)


def test_each_strongly_connected_component_yields_one_cycle():
    long_cycle = {f"n{n}": [f"n{(n + 1) % 5000}"] for n in range(5000)}
    cycle_paths = sorted(
        find_cycles({"free": ["a"], "a": ["b"], "b": ["a", "self"], "self": ["self"], **long_cycle})
    )
    assert cycle_paths == [["a", "b", "a"], [*long_cycle, "n0"], ["self", "self"]]
