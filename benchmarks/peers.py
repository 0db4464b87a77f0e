"""LangGraph and DBOS runners for a workload, each in its fastest durable configuration.

Each runner returns the elapsed seconds.
"""

import asyncio
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated, TypedDict

from shapes import Workload, start_clock

SYNCHRONOUS_FULL = 2


def require_durable_settings(engine) -> None:
    postgres_settings = {"SHOW fsync": "on", "SHOW synchronous_commit": "on"}
    settings = {"PRAGMA synchronous": SYNCHRONOUS_FULL} if engine.name == "sqlite" else postgres_settings
    with engine.connect() as connection:
        assert {query: connection.exec_driver_sql(query).scalar() for query in settings} == settings


def measure_langgraph(workload: Workload, directory: Path) -> float:
    """Return the seconds that LangGraph takes to run `workload` with its database in `directory`.

    The tasks run as one node fed by `Send`, which is much faster than one node per task.
    """
    from langgraph.channels import Topic
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import END, START, StateGraph
    from langgraph.types import Send

    class State(TypedDict):
        results: Annotated[list[str], Topic(str)]  # Keeps one step's results, so checkpoints stay small.
        next_wave: Annotated[int, lambda old, new: max(old, new)]

    def route_wave(state):
        wave = state["next_wave"]
        return END if wave == len(workload.waves) else [Send("work", (wave, n)) for n in workload.waves[wave]]

    with SqliteSaver.from_conn_string(str(directory / "peer.db")) as saver:
        saver.setup()
        assert saver.conn.execute("PRAGMA synchronous").fetchone() == (SYNCHRONOUS_FULL,)
        start_time = start_clock()
        graph = StateGraph(State)
        graph.add_node("work", lambda job: {"results": workload.run_task(job[1]), "next_wave": job[0] + 1})
        if not workload.is_chain:
            graph.add_node("join", lambda _: {})
            graph.add_edge("work", "join")
        for node in (START, "work" if workload.is_chain else "join"):
            graph.add_conditional_edges(node, route_wave, ["work", END])
        config = {"configurable": {"thread_id": "benchmark"}, "recursion_limit": 3 * len(workload.waves) + 3}
        graph.compile(checkpointer=saver).invoke({"next_wave": 0}, config, durability="sync")
        return time.perf_counter() - start_time


def measure_dbos(workload: Workload, directory: Path, url: str | None = None) -> float:
    """Return the seconds that DBOS takes to run `workload` as the steps of one workflow, with few threads
    writing results.

    The database is at `url`, or if `url` is None, a SQLite file in WAL mode in `directory`.
    """
    from dbos import DBOS

    @DBOS.step()
    def run_blocking_step(n):
        return workload.run_task(n)

    @DBOS.step()
    async def run_async_step(n):
        return workload.run_task(n)

    @DBOS.workflow()
    def run_sequentially():
        for n in range(workload.size):
            run_blocking_step(n)

    @DBOS.workflow()
    async def run_waves():
        for wave in workload.waves:
            await asyncio.gather(*(run_async_step(n) for n in wave))

    path = directory / "peer.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
    config = {"name": "benchmark", "system_database_url": url or f"sqlite:///{path}", "log_level": "ERROR"}
    instance = DBOS(config={**config, "enable_otlp": False, "max_executor_threads": 4 if url else 1})
    DBOS.launch()
    try:
        require_durable_settings(instance._sys_db.engine)
        start_time = start_clock()
        run_sequentially() if workload.is_chain else asyncio.run(run_waves())
        return time.perf_counter() - start_time
    finally:
        DBOS.destroy(destroy_registry=True)
