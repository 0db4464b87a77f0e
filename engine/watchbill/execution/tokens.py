"""Bearer tokens for turns.

A token identifies its turn, survives a restart, and is valid while the turn is open.
"""

import hmac
from collections.abc import Mapping

from watchbill.errors import RequestError
from watchbill.execution.environment_store import load_or_create_key
from watchbill.home import Home


def parse_bearer_token(headers: Mapping[str, str]) -> str:
    """Return the token in the Authorization header of `headers`, or "" if that header is absent."""
    return headers.get("authorization", "").removeprefix("Bearer ")


class TurnTokenSigner:
    def __init__(self, home: Home, url: str, shared_key: bytes | None = None) -> None:
        """Initialize `tools_url` from the engine's `url`, and the signing key from `shared_key` if given,
        otherwise from `home`.

        A shared key lets engines that share a ledger accept each other's tokens.
        """
        self.tools_url = f"{url}/mcp"
        self._key = shared_key or load_or_create_key(home.secrets_directory / "turns.key").encode()

    def create_token(self, run_id: str, turn_id: str) -> str:
        payload = f"{run_id}-{turn_id}"
        return f"{payload}-{hmac.digest(self._key, payload.encode(errors='replace'), 'sha256').hex()}"

    def verify_token(self, token: str) -> tuple[str, str]:
        """Verify the signature of `token` and return its run ID and turn ID. The core checks that the turn is
        open.
        """
        run_id, _, remainder = token.partition("-")
        turn_id = remainder.partition("-")[0]
        expected = self.create_token(run_id, turn_id)
        if not hmac.compare_digest(token.encode(errors="replace"), expected.encode(errors="replace")):
            raise RequestError("UNAUTHORIZED", "send $WATCHBILL_TOKEN as `Authorization: Bearer TOKEN`")
        return run_id, turn_id
