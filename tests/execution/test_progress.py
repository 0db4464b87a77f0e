from watchbill.backends.protocol import Text, ToolFinished, ToolStarted
from watchbill.execution.process.line_reader import MAX_LINE_BYTES, LineReader
from watchbill.execution.process.progress import ProgressDetector


def record_calls(detector, pairs):
    """Record each (call, result) in `pairs`, and return whether `detector` counted it as progress."""
    return [
        any(
            [
                detector.record_signal(ToolStarted(str(index), call)),
                detector.record_signal(ToolFinished(str(index), result)),
            ]
        )
        for index, (call, result) in enumerate(pairs)
    ]


def test_identical_calls_are_not_progress_and_distinct_calls_are():
    assert record_calls(ProgressDetector(), [("ls", "a")] * 50) == [True] + [False] * 49
    assert all(record_calls(ProgressDetector(), [(f"cat {n}", "a") for n in range(50)]))
    assert all(record_calls(ProgressDetector(), [("date", str(n)) for n in range(50)]))


def test_a_loop_of_two_calls_is_not_progress():
    assert not any(record_calls(ProgressDetector(), [("a", "1"), ("b", "2")] * 25)[2:])


def test_a_repeated_call_does_not_get_the_tool_call_timeout():
    detector = ProgressDetector()
    record_calls(detector, [("ls", "a")] * 2)
    detector.record_signal(ToolStarted("next", "ls"))
    assert not detector.is_in_tool_call
    detector.record_signal(Text(b"something new"))
    assert detector.is_in_tool_call


def test_an_overlong_line_is_truncated_and_later_lines_are_intact(tmp_path):
    path = tmp_path / "stdout"
    size = path.write_bytes(b"first\n" + b"x" * (MAX_LINE_BYTES + 99) + b"\nsecond\nunfinished")
    reader, lines = LineReader(path), []
    while reader.offset < size:
        lines += reader.read_lines(size)
    assert [*lines, *reader.flush_partial_line()] == [
        b"first",
        b"x" * MAX_LINE_BYTES,
        b"second",
        b"unfinished",
    ]
