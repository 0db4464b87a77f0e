"""Tests of external monitoring: metrics scraping and the JSON log."""

import json
import subprocess
import sys

import httpx2

from watchbill import Engine
from watchbill.runtime.engine_lock import find_engine

ERROR_LOGGING_SCRIPT = """
import threading, warnings
from watchbill.telemetry.logs import configure_json_logging

class FailingFinalizer:
    def __del__(self):
        raise ValueError("secret")

configure_json_logging()
warnings.warn("secret", RuntimeWarning)
FailingFinalizer()
threading.Thread(target=int, args=["secret"]).start()
"""


async def test_the_metrics_token_survives_a_restart_and_grants_no_other_route(home):
    async with Engine():
        url, token = find_engine(home).url, (home.secrets_directory / "metrics.token").read_text()
    headers = {"Authorization": f"Bearer {token}"}
    async with Engine(), httpx2.AsyncClient(base_url=url, trust_env=False) as http:
        assert "watchbill_commits_total" in (await http.get("/metrics", headers=headers)).text
        assert (await http.get("/metrics")).status_code == 401
        for method, path in (("GET", "/api/runs"), ("GET", "/"), ("POST", "/operations/prune")):
            assert (await http.request(method, path, headers=headers)).status_code == 401


def test_warnings_and_uncaught_errors_are_logged_as_json_without_their_messages():
    log = subprocess.run(
        [sys.executable, "-c", ERROR_LOGGING_SCRIPT], capture_output=True, text=True, check=True
    ).stderr
    warning, *errors = map(json.loads, log.splitlines())
    assert (warning["message"], warning["source"]) == ("Python warned: RuntimeWarning", "<string>:10")
    assert [line["errors"][0]["type"] for line in errors] == ["ValueError", "ValueError"]
    assert "secret" not in log
