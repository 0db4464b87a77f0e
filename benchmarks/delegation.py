"""Measure the latency of a delegation call with 100 running turns.

`uv run benchmarks/delegation.py`

The engine runs as a daemon. Each call comes from a different turn, and commits a new ticket.
"""

import asyncio
import http.client
import json
import statistics
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from watchbill import connect
from watchbill.client.daemon_control import stop_engine

TURN_COUNT = 100
SETTINGS = """
backend: idle
backends: {idle: {type: command, command: [sh, worker.sh]}}
maxParallelWorkers: 0
defaults: {maxCost: null}
"""
AGENT_SCRIPT = """[ $WATCHBILL_AGENT = review ] || exit 0
echo "$WATCHBILL_MCP_URL $WATCHBILL_TOKEN" >> tokens; exec sleep 600"""


def measure_call_ms(url, token, interface):
    arguments = {"prompt": f"Look, by {interface}", "run_in_background": True}
    path, body = "/tools/agent_explorer", arguments
    if interface == "MCP":
        params = {"name": "agent_explorer", "arguments": arguments}
        path, body = "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    start_time = time.perf_counter()
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request(
        "POST", path, json.dumps(body), headers | {"Accept": "application/json, text/event-stream"}
    )
    response_body = connection.getresponse().read()
    elapsed_seconds = time.perf_counter() - start_time
    connection.close()
    assert b"ticket" in response_body, response_body
    time.sleep(0.03)
    return elapsed_seconds * 1000


async def main(directory):
    project, tokens = directory / "project", directory / "project/tokens"
    project.mkdir()
    (project / "watchbill.yaml").write_text(SETTINGS)
    (project / "worker.sh").write_text(AGENT_SCRIPT)
    async with connect(directory / "home") as client:
        tasks = [{"id": str(n), "assignee": "review"} for n in range(TURN_COUNT)]
        run = await client.submit({"maxConcurrency": TURN_COUNT, "tasks": tasks}, project=project)
        try:
            while not tokens.exists() or len(tokens.read_text().splitlines()) < TURN_COUNT:
                await asyncio.sleep(0.1)
            for interface in ("HTTP", "MCP"):
                times = sorted(
                    measure_call_ms(*line.split(), interface) for line in tokens.read_text().splitlines()
                )
                print(
                    f"{interface}: {statistics.median(times):.1f} ms at the median, {times[94]:.1f} ms at p95"
                )
        finally:
            await client.stop(run)
            stop_engine(client.home)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
