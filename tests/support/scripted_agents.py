"""Scripted agents: real processes whose tool calls and exit the test controls."""

import asyncio
import http.client
import json
import shlex
import subprocess
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.cli_runner import wait_until_async

_AGENT_SCRIPT = """
turn="{directory}/$WATCHBILL_TURN"
cat > "$turn.message"
printf '%s\\n' "$WATCHBILL_AGENT" "$WATCHBILL_TASK" "$WATCHBILL_SESSION" "$WATCHBILL_TICKET" \\
  "$WATCHBILL_MCP_URL" "$WATCHBILL_TOKEN" "$PWD" "$WATCHBILL_PERSONA" > "$turn.draft"
mkfifo "$turn.fifo"
{{ mv "$turn.draft" "$turn.started"; read -r _; }} <>"$turn.fifo"
. "$turn.sh"
"""


class ToolCallError(Exception):
    pass


def send_request(url, token, path, body=None):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body[0]), headers)
        response = connection.getresponse()
        response_body = json.load(response)
    if response.status != 200:
        raise ToolCallError(f"{response_body['code']}: {response_body['message']}")
    return response_body


@dataclass
class ScriptedTurn:
    state_file: Path
    agent: str
    task: str
    session: str
    ticket: str
    url: str
    token: str
    directory: str
    persona: str

    @property
    def message(self):
        return self.state_file.with_suffix(".message").read_text()

    async def call_tool(self, tool, **arguments):
        return await asyncio.to_thread(send_request, self.url, self.token, f"/tools/{tool}", [arguments])

    def start_tool_call(self, tool, **arguments):
        """Return an asyncio task that calls `tool` with `arguments`, for a call that blocks."""
        return asyncio.create_task(self.call_tool(tool, **arguments))

    async def list_tools(self):
        return {
            tool["name"]: tool
            for tool in await asyncio.to_thread(send_request, self.url, self.token, "/tools")
        }

    def run_shell_command(self, command):
        return subprocess.run(
            command, shell=True, cwd=self.directory, check=True, capture_output=True, text=True
        ).stdout

    def end_turn(self, output="", *, final_command=""):
        self.state_file.with_suffix(".sh").write_text(f"printf %s {shlex.quote(output)}\n{final_command}\n")
        # A write-only open of the FIFO would block forever if the turn has been killed.
        with self.state_file.with_suffix(".fifo").open("r+b", buffering=0) as fifo:
            fifo.write(b"\n")


class ScriptedAgents:
    def __init__(self, cli_runner):
        self._cli_runner = cli_runner
        self._directory = cli_runner.directory.parent / "scripted-agents"
        self._directory.mkdir()
        self._claimed_files = set()
        self.configure_project()

    def configure_project(self, **settings):
        self._cli_runner.set_agent_script(_AGENT_SCRIPT.format(directory=self._directory), **settings)

    def list_unclaimed_turns(self):
        """Return the started turns that `wait_for_turn` has not yet returned, oldest first."""
        files = sorted(
            set(self._directory.glob("*.started")) - self._claimed_files,
            key=lambda file: file.stat().st_mtime_ns,
        )
        return [ScriptedTurn(file, *file.read_text().splitlines()) for file in files]

    async def wait_for_turn(self, name) -> ScriptedTurn:
        """Wait for the next turn whose agent, task or session is `name`, and return it."""
        turn = await wait_until_async(
            lambda: next(
                (
                    candidate
                    for candidate in self.list_unclaimed_turns()
                    if name in (candidate.agent, candidate.task, candidate.session)
                ),
                None,
            )
        )
        self._claimed_files.add(turn.state_file)
        return turn
