"""Browser authentication: a one-time sign-in URL is exchanged for a credential.

A credential has two parts. A browser sends its cookies to every port of a host, including any server that an
agent starts on loopback, so the cookie alone grants access only to static files. Data also requires the key,
which the page keeps in storage scoped to this port. Both are signed with a secret stored in the home, so a
credential survives an engine restart.
"""

import hmac
import secrets
import time
from dataclasses import dataclass

from watchbill.errors import RequestError
from watchbill.execution.environment_store import load_or_create_key
from watchbill.home import Home

SIGN_IN_CODE_TTL_SECONDS = 300
CREDENTIAL_TTL_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True, slots=True)
class BrowserCredential:
    cookie: str
    key: str


class BrowserSessions:
    def __init__(self, home: Home) -> None:
        self.cookie_name = home.unique_name
        self._secret_path = home.secrets_directory / "dashboard.key"
        self._code_expiry_times: dict[str, float] = {}

    @property
    def has_pending_sign_in(self) -> bool:
        """Whether any unused sign-in code has not yet expired."""
        self._code_expiry_times = {
            code: expiry_time
            for code, expiry_time in self._code_expiry_times.items()
            if expiry_time > time.time()
        }
        return bool(self._code_expiry_times)

    def create_sign_in_code(self) -> str:
        code = secrets.token_urlsafe(24)
        self._code_expiry_times[code] = time.time() + SIGN_IN_CODE_TTL_SECONDS
        return code

    def redeem_code(self, code: str) -> BrowserCredential:
        if self._code_expiry_times.pop(code, 0) < time.time():
            raise RequestError(
                "UNAUTHORIZED",
                "the sign-in link was already used or has expired; `watchbill ui` prints a new link",
            )
        load_or_create_key(self._secret_path)
        return self._sign_claim(f"{secrets.token_hex(8)}-{int(time.time()) + CREDENTIAL_TTL_SECONDS}")

    def is_valid_credential(self, cookie: str, key: str | None) -> bool:
        """Return whether `cookie` and `key` are authentic and unexpired.

        If `key` is None, check only `cookie`.
        """
        claim = cookie.partition(".")[0]
        try:
            expected = self._sign_claim(claim)
        except FileNotFoundError:
            return False
        return (
            hmac.compare_digest(cookie.encode(), expected.cookie.encode())
            and (key is None or hmac.compare_digest(key.encode(), expected.key.encode()))
            and int(claim.partition("-")[2]) > time.time()
        )

    def _sign_claim(self, claim: str) -> BrowserCredential:
        secret = self._secret_path.read_bytes()
        signature, key = (
            hmac.digest(secret, f"{purpose} {claim}".encode(), "sha256").hex() for purpose in ("seal", "key")
        )
        return BrowserCredential(f"{claim}.{signature}", key)
