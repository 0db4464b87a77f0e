import json

import pytest

from watchbill.errors import RequestError
from watchbill.graphs.for_each import expand_task, parse_items
from watchbill.graphs.plan import ForEach, Task
from watchbill.parsing import limits


def test_each_item_gets_a_numbered_task_and_is_interpolated_only_into_text_fields():
    task = Task(
        id="move",
        title="Move {{ item }}",
        kind="run",
        target="echo {{ other }}",
        description="{{item}} and {{ item }}",
        criteria=("{{ item }} builds",),
        dependencies=("list",),
        for_each=ForEach(task="list"),
    )
    first, second = expand_task(task, ["a\\1", "{{ item }}"])
    assert (first.id, first.item, first.for_each, first.dependencies) == ("move[1]", "a\\1", None, ("list",))
    assert (first.title, first.description, first.criteria) == (
        "Move a\\1",
        "a\\1 and a\\1",
        ("a\\1 builds",),
    )
    assert (second.id, second.title, second.target) == ("move[2]", "Move {{ item }}", task.target)


@pytest.mark.parametrize(
    ("output", "items"),
    [
        (b"", ()),
        (b"[]\n", ()),
        (b"a b\r\n\n  \nc", ("a b", "c")),
        ('["a\\nb", 1, {"k": "é"}, null]'.encode(), ("a\nb", "1", '{"k": "é"}', "null")),
        (b'{"k": 1}\n', ('{"k": 1}',)),
        (b"[draft] a\n[draft] b\n", ("[draft] a", "[draft] b")),
        (b"7\n", ("7",)),
    ],
)
def test_output_is_a_json_array_or_else_lines(output, items):
    assert parse_items(output) == items


@pytest.mark.parametrize(
    ("output", "code"),
    [
        (b"a\0b\0", "BAD_ITEM"),
        (b"\xff\n", "BAD_ITEM"),
        (json.dumps(["\ud800"]).encode(), "BAD_ITEM"),
        (b"x" * (limits.MAX_ARGUMENT_BYTES + 1), "TOO_LARGE"),
        (b"x\n" * (limits.MAX_TASK_COUNT + 1), "TOO_MANY_TASKS"),
    ],
    ids=["NUL", "not UTF-8", "surrogate", "large", "many"],
)
def test_items_that_cannot_be_passed_to_a_command_are_rejected(output, code):
    with pytest.raises(RequestError, match=code):
        parse_items(output)
