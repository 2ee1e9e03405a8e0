"""Decides what one card offers. A function of the card, the ledger and the terms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dra_plugin.model.rules import Entry, judge
from dra_plugin.model.terms import Layout, Terms
from partition.cards import Card, Placement


@dataclass(frozen=True)
class Offer:
    placement: Placement
    # Still listed, but impossible to allocate. The scheduler counts only listed devices, so removing
    # an offer would free its counters under an allocation that is already on its way.
    blocked: bool = False


@dataclass(frozen=True)
class CardOffers:
    card: Card  # without its passing state, so that equal offers compare equal
    offers: tuple[Offer, ...]


def offers_of(card: Card, in_service: bool, entries: Iterable[Entry], terms: Terms) -> CardOffers:
    held = list(judge(card, entries).standing.values())
    possible = _possible(card, terms)
    allowed = [p for p in possible if ("mig" if p.is_partition else "card") in terms.policy.kinds]
    busy = [i.placement for i in card.instances if i.pids and i.placement not in held]
    # A process outside every instance takes the whole card, unless it is the card's own tenant.
    taken = bool(card.pids) and card.whole not in held

    def is_blocked(placement: Placement) -> bool:
        if not in_service:
            return True
        # Blocking an allocated offer would overdraw its counters and stop the whole card.
        if placement in held:
            return False
        if terms.layout is Layout.PLAIN and card.rivals(placement, held):
            return True
        return taken or bool(card.rivals(placement, busy))

    # What is held stays listed whatever the policy has become, or its counters would be freed.
    listed = [p for p in _in_order(card, held) if p in allowed or p in held]
    offers = tuple(Offer(p, is_blocked(p)) for p in listed)
    if terms.layout is Layout.PLAIN:
        offers = tuple(offer for offer in offers if not offer.blocked)
    description = replace(
        card, minor=0, partitioned=False, partitioned_after_reset=False, instances=(), pids=()
    )
    return CardOffers(description, offers)


def _possible(card: Card, terms: Terms) -> list[Placement]:
    if terms.static or card.layout_fixed:
        if not card.partitioned:
            return [card.whole]
        if card.instances or terms.policy.pinned or card.mode_fixed:
            return [i.placement for i in card.instances if i.compute_id is not None]
        return [card.whole]  # an empty card can still be switched back for a claim
    if card.mode_fixed:
        return list(card.partitions) if card.partitioned else [card.whole]
    return [card.whole, *card.partitions]


def _in_order(card: Card, held: Sequence[Placement]) -> list[Placement]:
    """The scheduler takes the first fit, so within a profile an idle instance goes before a new carve."""
    spare = {i.placement for i in card.instances if not i.pids and i.placement not in held}
    rank = {profile: n for n, profile in enumerate(dict.fromkeys(p.profile for p in card.partitions))}
    return [card.whole, *sorted(card.partitions, key=lambda p: (rank[p.profile], p not in spare))]
