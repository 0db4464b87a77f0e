"""`watchbill worker`: execution of turns on this machine for remote engines."""

from typing import Annotated

import typer

from watchbill.cli.options import JsonOption
from watchbill.cli.output import print_result
from watchbill.errors import RequestError
from watchbill.home import Home


def run_worker(
    labels: Annotated[str, typer.Option(metavar="A,B", help="The labels by which `runsOn` selects it.")],
    temporal: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: $TEMPORAL_ADDRESS, or the profile's.")
    ] = None,
    slots: Annotated[int, typer.Option(min=1, help="Maximum concurrent turns.", metavar="N")] = 4,
    as_json: JsonOption = False,
) -> None:
    """Run a worker that executes turns for a remote engine.

    Turns outlive it, and it adopts them when restarted.
    """
    import asyncio
    import logging

    from watchbill.catalog.schema import validate_label
    from watchbill.cluster import require_extra
    from watchbill.parsing.scalar_types import InvalidValueError

    try:
        label_names = list(dict.fromkeys(validate_label(name.strip()) for name in labels.split(",")))
    except InvalidValueError as error:
        raise RequestError(error.code, str(error)) from None
    require_extra()
    from watchbill.cluster.worker import run_worker

    def print_ready_message(worker_id: str) -> None:
        text = f"Worker {worker_id} takes {slots} turns at once for {', '.join(label_names)}"
        print_result({"host": worker_id, "labels": label_names, "slots": slots}, text, as_json)

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(run_worker(Home.from_path(), temporal, label_names, slots, print_ready_message))
