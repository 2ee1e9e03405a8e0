"""A request that got `no-gpu`, and why it got no card."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum


class Absence(StrEnum):
    NO_CARD = "NoCard"
    ALL_BUSY = "AllBusy"
    NOT_GRANTED = "NotGranted"
    UNKNOWN = "Unknown"


EXPLANATIONS = {
    Absence.NO_CARD: "this node has no card that fits the request",
    Absence.ALL_BUSY: "the cards on this node that the namespace may use were busy",
    Absence.NOT_GRANTED: "no GPUGrant gives the namespace a card on this node that fits the request",
    Absence.UNKNOWN: "this node cannot tell: a card is out of service, or the grants cannot be read",
}


@dataclass(frozen=True)
class Fallback:
    """Stored in claim records, so a new field needs a default."""

    request: str
    device: str
    share_id: str = ""
    reason: Absence = field(default=Absence.UNKNOWN, compare=False)

    @property
    def parent_request(self) -> str:
        return self.request.partition("/")[0]


@dataclass(frozen=True)
class Prospect:
    """One card, as a namespace that got none sees it."""

    is_granted: bool
    is_in_service: bool
    is_busy: bool


def absence(cards: Sequence[Prospect], knows_grants: bool) -> Absence:
    """The scheduler keeps no reason, so it is inferred. A card that was there for the taking did not fit."""
    if cards and not knows_grants:
        return Absence.UNKNOWN
    granted = [card for card in cards if card.is_granted]
    if any(card.is_in_service and card.is_busy for card in granted):
        return Absence.ALL_BUSY
    if not all(card.is_in_service for card in granted):
        return Absence.UNKNOWN
    return Absence.NO_CARD if len(granted) == len(cards) else Absence.NOT_GRANTED
