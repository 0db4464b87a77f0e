"""A harness that runs a backend's turns as the shim does, without the engine."""

import os
import signal
import subprocess
import time
import uuid
from dataclasses import replace
from pathlib import Path

import psutil

from tests.support.cli_runner import wait_until
from watchbill.backends.protocol import TurnRequest
from watchbill.backends.registry import BACKENDS, build_turn_command
from watchbill.catalog.generation import Model, RoleConfig
from watchbill.graphs.plan import BackendSpec

WRITER_TOOLS = ("read", "search", "write", "edit", "exec")


def build_role_config(*tools, **fields):
    return RoleConfig(persona="You are the ship's carpenter.", tools=tools, **fields)


class BackendSession:
    """A workspace with a sibling home directory, in which tests run turns."""

    def __init__(self, root, backend, env, **defaults):
        """Create the directories under `root`. `defaults` overrides fields of every turn's request."""
        self.root = root
        self.workspace = root / "workspace"
        self.secrets = root / "home" / "secrets"
        self.outputs = root / "home" / "outputs"
        for directory in (self.workspace, self.secrets, self.outputs):
            directory.mkdir(parents=True)
        self._default_request = TurnRequest(
            turn="",
            spec=BackendSpec(type=backend),
            role_config=build_role_config(*WRITER_TOOLS),
            model=Model(),
            handle=str(uuid.uuid4()),
            resume=False,
            max_steps=None,
            sandbox=True,
            workspace=self.workspace,
            turn_directory=root,
            persona=root,
            outputs=self.outputs,
            secrets=self.secrets,
            env=env,
        )
        self._default_request = replace(self._default_request, **defaults)

    def build_request(self, **overrides):
        turn_id = uuid.uuid4().hex
        directory = self.root / "home" / turn_id
        directory.mkdir()
        request = replace(
            self._default_request,
            turn=turn_id,
            turn_directory=directory,
            persona=directory / "persona.md",
            **overrides,
        )
        request = replace(request, run_started=time.time())
        request.persona.write_text(request.role_config.persona)
        return request

    def start_turn(self, message, **overrides):
        return TurnProcess(self.build_request(**overrides), message)

    def run_turn(self, message, **overrides):
        return self.start_turn(message, **overrides).wait_for_exit()


def list_open_files(process):
    try:
        return [file.path for file in process.open_files()]
    except psutil.Error:
        return []


class TurnProcess:
    def __init__(self, request, message):
        self.request = request
        self.backend = BACKENDS[request.spec.type]
        self.stdout = request.turn_directory / "stdout"
        command = build_turn_command(request)
        (request.turn_directory / "stdin").write_text(f"{message}\n\nTurn {request.turn}.")
        script = 'directory=$1; shift; "$@" <"$directory/stdin" >"$directory/stdout" 2>"$directory/stderr"'
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", script, "sh", request.turn_directory, *command.argv],
            cwd=request.workspace,
            env=command.env,
            start_new_session=True,
        )

    def wait_for_exit(self):
        try:
            return self.parse_output(self._process.wait())
        finally:
            if self._process.returncode is None:  # The test timed out.
                self.kill_processes()

    def kill_after_output(self, *, stdout_text, transcript_text=None):
        """Kill the turn once its stdout contains `stdout_text` and its transcript, which lags, contains
        `transcript_text`.
        """
        self._wait_for_text(stdout_text, self.request.turn_directory, "stdout")
        if transcript_text:
            self._wait_for_text(transcript_text, Path(self.request.env["HOME"]), ".claude/projects/*/*.jsonl")
        return self.kill_processes()

    def kill_processes(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        # A preforked interpreter exits only after its proxy process.
        wait_until(lambda: not self._has_interpreter())
        return self.parse_output(None)

    def _has_interpreter(self):
        return any(
            (process.info["name"] or "").startswith("python")
            and str(self.stdout.resolve()) in list_open_files(process)
            for process in psutil.process_iter(["name"])
        )

    def parse_output(self, status):
        """Parse the turn's files with a new parser and the exit `status`, as the engine does after a
        restart.
        """
        parser = self.backend.create_parser(self.request)
        self.lines = self.stdout.read_bytes().splitlines()
        self.signals = [signal for line in self.lines for signal in parser.parse_line(line)]
        stderr = (self.request.turn_directory / "stderr").read_text(errors="replace")
        self.result = parser.build_result(status, stderr, time.time())
        self.usage = parser.get_usage()
        return self

    def filter_signals(self, signal_type):
        return [signal for signal in self.signals if isinstance(signal, signal_type)]

    def _wait_for_text(self, text, directory, pattern):
        while not any(text.encode() in file.read_bytes() for file in directory.glob(pattern)):
            assert self._process.poll() is None, f"the turn exited before writing {text!r}"
            time.sleep(0.01)
