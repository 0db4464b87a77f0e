"""Tests of the reuse of the files that hold large dependency outputs."""

import os

import psutil
import pytest

from tests.support.cli_runner import build_barrier_command, index_tickets_by_task
from watchbill.execution import output_copies

LIST_TASK = {"id": "list", "run": "seq -f %04000g 6 | tee expected"}
COMPARE_COMMAND = "cmp expected $WATCHBILL_OUTPUTS/list"


def build_item_task(command, **fields):
    return {"id": "each", "run": command, "forEach": {"task": "list"}, **fields}


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes of write calls")
@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="macOS has no I/O counters")
async def test_bytes_written_grow_linearly_with_the_item_count(engine):
    async def count_written_bytes(item_count):
        initial_count = psutil.Process().io_counters().write_chars
        list_task = {"id": "list", "run": f"seq -f %050000g {item_count}"}
        run = await engine.run([list_task, build_item_task("test -s $WATCHBILL_OUTPUTS/list")])
        assert run.counts == {"done": item_count + 2}
        return psutil.Process().io_counters().write_chars - initial_count

    assert await count_written_bytes(60) < 8 * await count_written_bytes(10)


@pytest.mark.parametrize(
    "modification",
    [
        "echo more >> list",
        "printf x 1<> list",
        ": > list",
        "chmod 0 list",
        "rm list",
        "mv list $OLDPWD/moved-$WATCHBILL_TURN; echo more >> $OLDPWD/moved-$WATCHBILL_TURN",
    ],
)
async def test_each_item_and_check_reads_the_whole_list_whatever_others_did_to_it(engine, modification):
    check = f"{COMPARE_COMMAND} && ls -l $WATCHBILL_OUTPUTS/list | grep -q ^-rw"
    item_task = build_item_task(f"{check} && cd $WATCHBILL_OUTPUTS && {{ {modification}; }}", checks=[check])
    run = await engine.run([LIST_TASK, item_task])
    assert run.counts == {"done": 8}
    assert not (engine.home.runs_directory / run.id / "pooled-outputs").exists()


async def test_concurrent_turns_do_not_share_a_file(engine):
    writer = f"{build_barrier_command('started')}; echo more >> $WATCHBILL_OUTPUTS/list; touch go"
    reader = f"touch started; {build_barrier_command()}; {COMPARE_COMMAND}"
    tasks = [
        {"id": task_id, "run": command, "dependencies": "list"}
        for task_id, command in (("writer", writer), ("reader", reader))
    ]
    assert (await engine.run([LIST_TASK, *tasks])).state == "done"


async def test_a_replaced_output_is_not_served_from_the_pool(engine):
    command = "seq -f $WATCHBILL_TURN%04000g 6 | tee expected"
    check = f"{COMPARE_COMMAND} && {{ test -e second || ! touch second; }}"
    run = await engine.run([{"id": "list", "run": command, "checks": [check], "retries": 1}])
    checks = index_tickets_by_task(run)["list"].checks
    assert [turn.outcome for turn in checks] == ["failed", "completed"]


async def test_outputs_are_copied_on_a_file_system_without_hard_links(engine, monkeypatch):
    def reject_link(*paths):
        raise PermissionError(paths)

    monkeypatch.setattr(os, "link", reject_link)
    assert (await engine.run([LIST_TASK, build_item_task(COMPARE_COMMAND)])).counts == {"done": 8}


async def test_the_pools_are_bounded(engine, monkeypatch):
    monkeypatch.setattr(output_copies, "_MAX_POOLED_OUTPUTS", 2)
    tasks = [{**LIST_TASK, "id": task_id} for task_id in "abcd"]
    command = "cat $WATCHBILL_OUTPUTS/* | wc -l; ls $WATCHBILL_OUTPUTS/../pooled-outputs | wc -l"
    run = await engine.run([*tasks, {"id": "reader", "run": command, "dependencies": list("abcd")}])
    assert run.tickets[-1].output.split() == ["24", "2"]
