"""The part of the `Backend` protocol that all adapters implement identically."""

from watchbill.backends.adapter.parser import AdapterParser, render_line
from watchbill.backends.protocol import TurnRequest


class AdapterBackend:
    keeps_history = True
    is_sandboxed = True
    supports_images = False
    max_stdout_bytes = 2**30

    def build_attach_command(self, request: TurnRequest) -> None:
        """Return None for any `request`: adapters have no interactive interface."""

    def create_parser(self, request: TurnRequest) -> AdapterParser:
        return AdapterParser(request)

    def render_line(self, line: bytes) -> str | None:
        return render_line(line)
