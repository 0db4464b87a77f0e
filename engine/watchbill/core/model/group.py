"""The records that relate sessions across runs: groups and lead mode."""

from dataclasses import dataclass

from watchbill.core.model.message import MailboxAddress

MAX_GROUP_MEMBERS = 8


@dataclass(frozen=True, slots=True)
class Group:
    id: str
    """Tickets refer to the group by this id, so renaming the group does not affect them."""
    name: str
    lead: MailboxAddress
    members: tuple[MailboxAddress, ...]


@dataclass(frozen=True, slots=True)
class LeadMode:
    session: MailboxAddress
    on: bool = False
    watching: tuple[MailboxAddress, ...] = ()
