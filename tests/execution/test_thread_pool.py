import asyncio
import sys
import threading
from contextlib import closing
from functools import partial

import pytest

from tests.support.cli_runner import wait_until_async
from watchbill.execution.process.thread_pool import ThreadPool


@pytest.fixture(params=[60, 1e-5])
async def threads(request, monkeypatch):
    original_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # Forces thread switches between any two operations.
    # With the short timeout, some threads time out just as they are woken.
    monkeypatch.setattr("watchbill.execution.process.thread_pool._IDLE_TIMEOUT_SECONDS", request.param)
    with closing(ThreadPool()) as threads:
        yield threads
    sys.setswitchinterval(original_interval)


async def test_work_items_do_not_block_each_other(threads):
    barrier, arrivals = threading.Barrier(100, timeout=60), []
    for _ in range(100):
        threads.submit_work(lambda: partial(arrivals.append, barrier.wait()))
    await wait_until_async(lambda: len(arrivals) == 100)
    assert sorted(arrivals) == list(range(100))


async def test_each_work_item_in_a_burst_runs_exactly_once(threads):
    results = asyncio.Queue()
    for burst in [1, 2, 3, 7] * 100:
        for number in range(burst):
            threads.submit_work(partial(partial, results.put_nowait, number))
        assert sorted([await results.get() for _ in range(burst)]) == list(range(burst))
    assert results.empty()


def fail_thread_start(thread):
    raise RuntimeError("can't start new thread")


async def test_work_is_queued_when_no_thread_can_be_started(threads, monkeypatch):
    release_event, results = threading.Event(), []
    threads.submit_work(lambda: partial(results.append, release_event.wait()))
    monkeypatch.setattr(threading.Thread, "start", fail_thread_start)
    for number in range(3):
        threads.submit_work(partial(partial, results.append, number))
    release_event.set()
    await wait_until_async(lambda: len(results) == 4)
    assert results == [True, 0, 1, 2]


async def test_close_stops_all_threads(threads):
    used_threads = []
    for _ in range(20):
        threads.submit_work(lambda: partial(used_threads.append, threading.current_thread()))
    await wait_until_async(lambda: len(used_threads) == 20)
    threads.close()
    await wait_until_async(lambda: not any(thread.is_alive() for thread in used_threads))


async def test_queued_work_runs_once_a_thread_can_be_started(threads, monkeypatch):
    results = []
    with monkeypatch.context() as patch:
        patch.setattr("watchbill.execution.process.thread_pool._IDLE_TIMEOUT_SECONDS", 0.01)
        patch.setattr(threading.Thread, "start", fail_thread_start)
        threads.submit_work(partial(partial, results.append, "ran"))
    assert await wait_until_async(lambda: results) == ["ran"]
