"""The expected digests were computed by release 0.1.0, whose ledgers store them."""

import pytest

from watchbill.core.collaboration.delegation import DelegationRequest
from watchbill.core.model.digests import compute_digest
from watchbill.core.model.message import MailboxAddress
from watchbill.graphs.plan import Check, ForEach, Limits, Task

TASK = Task(
    id="a",
    title="t",
    kind="agent",
    target="implement",
    dependencies=("b",),
    checks=(Check(name="n", command="c"),),
    for_each=ForEach(items=("x", "y")),
    limits=Limits(retries=1, idle_timeout=60.0),
    requires_changes=True,
)


@pytest.mark.parametrize(
    ("parts", "expected_digest"),
    [
        ((MailboxAddress("r", "b"), "id"), "a01e77294b52cd9d354f94e0"),
        ((DelegationRequest("a", "it's"), DelegationRequest("a", "p", "d", "m")), "b9f02752d4ff83cbb5cd8411"),
        ((TASK,), "5c3bc08576008bfd63776ae4"),
        (("a", None, 1.5), "b0b3a7f0993379f4ff7b2960"),
    ],
)
def test_a_request_has_the_same_digest_as_in_ledger_format_1(parts, expected_digest):
    assert compute_digest(*parts) == expected_digest
