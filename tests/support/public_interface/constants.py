"""Error and reason codes, the values of enumerations, and environment variables."""

import re
from typing import get_args, get_type_hints

from docs.codes import collect_codes
from docs.generate import ROOT
from watchbill.core.model.mission import GOAL
from watchbill.core.model.outcome import Outcome
from watchbill.core.model.run import RUN
from watchbill.core.model.session import SESSION
from watchbill.core.model.ticket import TICKET, PipelineStep, TicketKind, Verdict

_VARIABLE_LITERAL = re.compile(r"""["']((?:WATCHBILL|OTEL)_[A-Z_]+)["'{]""")
"""A quoted environment variable name, or a prefix such as `WATCHBILL_INPUT_`."""


def list_names():
    for code, uses in collect_codes(ROOT / "engine").items():
        yield from (f"code {code} {kind}" for kind in uses.kinds)
    yield from (f"code {code} derived" for code in _list_derived_codes())
    for machine in (TICKET, SESSION, RUN, GOAL):
        yield from (f"value {machine.kind}-state {state}" for state in machine.states)
        yield from (f"value {machine.kind}-event {event}" for event in machine.table)
    for label, enumeration in {"origin": TicketKind, "outcome": Outcome, "step": PipelineStep}.items():
        yield from (f"value {label} {member.value}" for member in enumeration)
    for source_file in (ROOT / "engine").rglob("*.py"):
        yield from (f"variable {name}" for name in _VARIABLE_LITERAL.findall(source_file.read_text("utf-8")))


def _list_derived_codes():
    """Yield the reason codes that the core derives from identifiers and values, for which `docs.codes` finds
    no literal.

    A step's member name is the code of a ticket in that step, and the prefix of `<STEP>_FAILED`.
    """
    yield from (step.name for step in PipelineStep)
    yield from (f"GOAL_{state.upper()}" for state in GOAL.states)
    yield from (outcome.upper() for outcome in Outcome)
    yield from (action.upper() for action in get_args(get_type_hints(Verdict)["action"]))
