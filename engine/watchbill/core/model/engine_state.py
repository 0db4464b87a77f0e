"""The type alias for an engine's in-memory state."""

from watchbill.core.model.run_context import RunContext
from watchbill.core.model.shared_state import SharedState

EngineState = SharedState[RunContext]
