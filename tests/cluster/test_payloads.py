"""Serialization round-trip tests of turn specifications and results."""

from dataclasses import replace

from msgspec.structs import asdict

from tests.backends.sessions import build_role_config
from watchbill.backends.protocol import TurnRequest
from watchbill.catalog.generation import Model
from watchbill.cluster.payloads import RemoteTurnResult, WorkerTurnSpec
from watchbill.core.model.events import TurnEnded
from watchbill.core.model.outcome import FailureCode, Outcome, TurnResult, Usage
from watchbill.core.model.turn import Turn, TurnProgress
from watchbill.graphs.plan import BackendSpec


def test_a_turn_spec_round_trips(tmp_path):
    turn = Turn("run", 0, 1, "run.1", "agent", 1.5, session="one", progress=TurnProgress(runtime_seconds=2))
    request = TurnRequest(
        turn=turn.id,
        spec=BackendSpec(type="claude"),
        role_config=build_role_config("read"),
        model=Model(model="sonnet"),
        handle="handle",
        resume=False,
        max_steps=None,
        sandbox=True,
        env={"WATCHBILL_RUN": "run"},
        **dict.fromkeys(("workspace", "turn_directory", "persona", "outputs", "secrets"), tmp_path),
    )
    original = WorkerTurnSpec(
        turn=turn, agent=request, worktree_name="one", source=None, idle_timeout=600, is_last_check=False
    )
    decoded = WorkerTurnSpec.from_bytes(original.to_bytes())
    assert asdict(decoded.turn) == asdict(turn)
    assert replace(decoded, turn=turn) == original


def test_a_result_preserves_binary_output():
    result = TurnResult(Outcome.FAILED, "exit status", FailureCode.EXIT_STATUS, "exit status 1", b"\xff\n\0")
    original = RemoteTurnResult(TurnEnded("run", "run.1", result, Usage(3, 0.5), exit_status=1), commit="abc")
    assert RemoteTurnResult.from_bytes(original.to_bytes()) == original
