"""A harness that runs an adapter's turns in the test process, so that its libraries are imported only
once.
"""

import asyncio
import os
import time
from dataclasses import dataclass
from unittest import mock

from tests.backends.sessions import BackendSession
from watchbill.backends.adapter.parser import AdapterParser, render_line
from watchbill.backends.adapter.runner import run_adapter
from watchbill.backends.protocol import TurnRequest
from watchbill.core.model.outcome import TurnResult, Usage


@dataclass(frozen=True)
class InProcessTurn:
    request: TurnRequest
    signals: list
    logs: list[str]
    result: TurnResult
    usage: Usage

    def filter_signals(self, signal_type):
        return [signal for signal in self.signals if isinstance(signal, signal_type)]


class AdapterSession(BackendSession):
    """A session that can run turns in-process. `start_turn` and `run_turn` still launch a subprocess."""

    def __init__(self, root, turn_runner, spec, env):
        super().__init__(root, spec.type, env, spec=spec)
        self.spec, self.env = spec, env
        self._turn_runner = turn_runner

    def run_in_process(self, message="[task]", **overrides):
        request = self.build_request(**overrides)
        stdout = request.turn_directory / "stdout"
        with mock.patch.dict(os.environ, request.env, clear=True), stdout.open("w") as output:
            asyncio.run(run_adapter(self._turn_runner, request, message, output))
        parser, lines = AdapterParser(request), stdout.read_bytes().splitlines()
        signals = [signal for line in lines for signal in parser.parse_line(line)]
        logs = list(filter(None, map(render_line, lines)))
        return InProcessTurn(
            request, signals, logs, parser.build_result(0, "", time.time()), parser.get_usage()
        )
