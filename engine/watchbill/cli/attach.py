"""Interactive attachment to a session through its backend's native interface."""

import asyncio
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from watchbill.backends.protocol import TOKEN_VARIABLE, ProcessCommand, TurnRequest
from watchbill.backends.proxies import exclude_from_proxy
from watchbill.backends.registry import BACKENDS
from watchbill.client.daemon_client import DaemonClient
from watchbill.commands.attachment import PrepareAttachment
from watchbill.core.model.session import ATTACHED, CLOSED, Session
from watchbill.errors import RequestError, WatchbillError
from watchbill.execution.environment_store import capture_shell_environment
from watchbill.queries.session_queries import FindSession
from watchbill.runtime import requests
from watchbill.runtime.engine_lock import find_engine

_POLL_INTERVAL_SECONDS = 0.1
_KEEP_ALIVE_SECONDS = 3


async def attach_to_session(client: DaemonClient, session_reference: str) -> str:
    """Attach through `client` to the session that `session_reference` names, run the backend's native
    interface until it exits, and return the session ID.
    """
    with tempfile.TemporaryDirectory() as directory:
        session = client.execute(FindSession(session_reference))
        request = client.execute(PrepareAttachment(session))
        output_directory = Path(directory)
        request = replace(
            request,
            persona=output_directory / "persona.md",
            outputs=output_directory,
            env={**capture_shell_environment(), **request.spec.env},
        )
        request.persona.write_text(request.role_config.persona, encoding="utf-8")
        _build_attach_command(request, session)  # Validate before the turn is interrupted.
        await client.perform(requests.Attach(id=session.id))
        # The backend process handles Ctrl-C.
        previous_handler = signal.signal(signal.SIGINT, lambda *_: None)
        try:
            while client.execute(FindSession(session.id)).state not in (ATTACHED, CLOSED):
                await client.ensure_engine_for_run(session.run)
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            token = await client.perform(requests.AttachmentToken(id=session.id))
            if token and (address := find_engine(client.home)):
                env = {**request.env, TOKEN_VARIABLE: token}
                request = replace(request, env=env, tools_url=f"{address.url}/mcp")
            command = _build_attach_command(request, session)
            process_future = asyncio.ensure_future(
                asyncio.to_thread(
                    subprocess.run, command.argv, env=command.env, cwd=request.working_directory, check=False
                )
            )
            # Keep-alive: an idle engine exits, which would make the session's tools unavailable.
            while not (await asyncio.wait([process_future], timeout=_KEEP_ALIVE_SECONDS))[0]:
                with suppress(WatchbillError):
                    await client.perform(requests.AttachmentToken(id=session.id))
            await process_future
        finally:
            signal.signal(signal.SIGINT, previous_handler)
            await client.perform(requests.Attach(id=session.id, release=True))
    return session.id


def _build_attach_command(request: TurnRequest, session: Session) -> ProcessCommand:
    has_workspace = request.working_directory.is_dir()
    if has_workspace and (command := BACKENDS[request.spec.type].build_attach_command(request)):
        return ProcessCommand(command.argv, exclude_from_proxy(command.env, request.tools_url))
    cause = (
        f"backend {session.backend} has no interactive interface"
        if has_workspace
        else f"the worktree of session {session.id} no longer exists"
    )
    raise RequestError("CANNOT_ATTACH", f"{cause}; use `watchbill logs` and `watchbill send`")
