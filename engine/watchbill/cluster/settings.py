"""The engine's worker settings, read from environment variables."""

import ipaddress
import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from watchbill.errors import RequestError
from watchbill.parsing.scalar_types import InvalidValueError, parse_duration

LISTEN_VARIABLE = "WATCHBILL_LISTEN"
URL_VARIABLE = "WATCHBILL_URL"
CERTIFICATE_VARIABLE = "WATCHBILL_TLS_CERT"
KEY_VARIABLE = "WATCHBILL_TLS_KEY"
WORKER_TIMEOUT_VARIABLE = "WATCHBILL_WORKER_PATIENCE"
VARIABLES = (LISTEN_VARIABLE, URL_VARIABLE, CERTIFICATE_VARIABLE, KEY_VARIABLE, WORKER_TIMEOUT_VARIABLE)


@dataclass(frozen=True, slots=True)
class WorkerListenerConfig:
    """The address at which agents on workers reach the engine's tools."""

    host: str
    port: int
    url: str
    certificate: str | None
    key: str | None


def read_worker_timeout() -> float:
    try:
        return parse_duration(os.environ.get(WORKER_TIMEOUT_VARIABLE) or "2m")
    except InvalidValueError as error:
        raise RequestError("BAD_SETTING", f"{WORKER_TIMEOUT_VARIABLE}: {error}") from None


def read_listener_config() -> WorkerListenerConfig | None:
    listen, url, certificate, key = (
        os.environ.get(name) for name in (LISTEN_VARIABLE, URL_VARIABLE, CERTIFICATE_VARIABLE, KEY_VARIABLE)
    )
    if not listen:
        return None
    host, _, port = listen.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise RequestError("BAD_SETTING", f"{LISTEN_VARIABLE} is {listen!r}; write HOST:PORT")
    if not url and host in ("0.0.0.0", "[::]"):
        raise RequestError(
            "BAD_SETTING", f"no worker can connect to {host}; set {URL_VARIABLE} to a reachable address"
        )
    url = (url or f"{'https' if certificate else 'http'}://{listen}").rstrip("/")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or parts.path or not parts.hostname:
        raise RequestError("BAD_SETTING", f"{URL_VARIABLE} is {url!r}; write https://HOST:PORT")
    is_listener_secure = certificate or is_loopback(listen)
    is_url_secure = parts.scheme == "https" or is_loopback(parts.netloc)
    if not (is_listener_secure and is_url_secure):
        remediation = (
            f"set {CERTIFICATE_VARIABLE} and {KEY_VARIABLE}, or listen on loopback behind an https "
            f"proxy named in {URL_VARIABLE}"
        )
        raise RequestError("TLS_NEEDED", f"turns' tokens would cross the network unencrypted; {remediation}")
    return WorkerListenerConfig(host.strip("[]"), int(port), url, certificate, key)


def is_loopback(address: str) -> bool:
    """Return whether `address`, in the form HOST:PORT, is a loopback address."""
    host = urlsplit(f"//{address}").hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
