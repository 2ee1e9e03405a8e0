"""The conflict rules. The scheduler is a planner that is checked here: it can allocate a device twice."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dra_plugin.model.claims import Holding
from dra_plugin.model.names import placement_named
from dra_plugin.model.refusal import Reason, Refusal
from partition.cards import Card, Placement


@dataclass(frozen=True)
class Entry:
    """A holding in the ledger."""

    uid: str
    holding: Holding


@dataclass(frozen=True)
class Conflict:
    loser: Entry
    winners: tuple[Entry, ...]

    def refusal(self) -> Refusal:
        devices = ", ".join(sorted({winner.holding.device for winner in self.winners}))
        own = all(winner.uid == self.loser.uid for winner in self.winners)
        holder = "this claim also has" if own else "another claim holds"
        return Refusal(
            Reason.DEVICE_CONFLICT,
            f"{self.loser.holding.device} cannot be held together with {devices}, which "
            f"{holder}; delete the pod to have it placed again",
        )


@dataclass(frozen=True)
class Verdict:
    standing: dict[Entry, Placement]
    conflicts: list[Conflict]


def judge(card: Card, entries: Iterable[Entry]) -> Verdict:
    """Which holdings on one card stand. An earlier entry wins, and a refused one holds nothing."""
    standing: dict[Entry, Placement] = {}
    conflicts = []
    for entry in entries:
        if entry.holding.admin or entry.holding.card != card.address:
            continue
        # A partition that the driver no longer lists could be anywhere on the card.
        placement = placement_named(card, entry.holding.device) or card.whole
        rivals = card.rivals(placement, standing.values())
        if rivals:
            conflicts.append(Conflict(entry, tuple(e for e, held in standing.items() if held in rivals)))
        else:
            standing[entry] = placement
    return Verdict(standing, conflicts)


def first_conflict(card: Card, prepared: Sequence[Entry], new: Sequence[Entry]) -> Conflict | None:
    """Why `new` cannot join what is prepared, if it cannot."""
    return next((c for c in judge(card, [*prepared, *new]).conflicts if c.loser in new), None)
