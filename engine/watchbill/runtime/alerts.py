"""Operator notifications, sent through apprise."""

import logging
from collections.abc import Sequence

from watchbill.errors import RequestError
from watchbill.execution.environment_store import EnvironmentStore
from watchbill.home import Home

log = logging.getLogger("watchbill")


def validate_urls(urls: Sequence[str]) -> None:
    for url_number, url in enumerate(urls, 1):
        from apprise import Apprise  # Slow to import, and most projects have no `notify`.

        if not Apprise().add(url):
            raise RequestError(
                "BAD_NOTIFY",
                f"apprise cannot use URL {url_number} under `notify` in watchbill.yaml; correct it",
            )


def send_run_alert(home: Home, run_id: str, text: str) -> None:
    environment = EnvironmentStore(home).load(run_id)
    send_notification(environment.notify if environment else (), text)


def send_notification(urls: Sequence[str], text: str) -> None:
    """Send `text` to `urls` without retrying: a failing service must not block a run or receive
    duplicates.
    """
    from apprise import Apprise, NotifyFormat

    service = Apprise(list(urls))
    if urls and not service.notify(text, title="Watchbill", body_format=NotifyFormat.TEXT):
        log.warning("A notification could not be delivered")
