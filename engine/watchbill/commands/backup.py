"""The command that copies the ledger to a backup file."""

from pathlib import Path

from watchbill.errors import RequestError
from watchbill.ledger.pruning import create_backup
from watchbill.runtime.registry import LocalCommand, LocalContext, register_handler


class BackUpLedger(LocalCommand[None], frozen=True):
    target_path: Path


@register_handler(BackUpLedger)
def back_up_ledger(context: LocalContext, request: BackUpLedger) -> None:
    if context.ledger.is_placeholder:
        raise RequestError("NOT_FOUND", f"{context.home.path} has no ledger yet; check WATCHBILL_HOME")
    create_backup(context.ledger, request.target_path)
