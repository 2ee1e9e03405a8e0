"""Decides what one card offers. A function of the card, the ledger and the terms."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from dra_plugin.model.faults import Fault
from dra_plugin.model.names import Strategy, device_name
from dra_plugin.model.rules import Seat
from dra_plugin.model.terms import Layout, Terms
from partition.cards import Card, Placement


@dataclass(frozen=True)
class Offer:
    placement: Placement
    strategy: Strategy | None = None  # None if exclusive
    # Still listed, but impossible to allocate. The scheduler counts only listed devices, so removing
    # an offer would free its counters under an allocation that is already on its way.
    blocked: bool = False
    closed: bool = False  # takes no further share; blocking would not stop one from 1.35 on
    held_by: str | None = None
    checked_before_bind: bool = False
    evicts: bool = False  # tainted, so that its pods are deleted
    granted: frozenset[str] | None = None  # the namespaces that may use it, if not all may


@dataclass(frozen=True)
class CardOffers:
    card: Card  # without its passing state, so that equal offers compare equal
    offers: tuple[Offer, ...]


def offers_of(
    card: Card,
    in_service: bool,
    seats: Sequence[Seat],
    terms: Terms,
    closed: Set[str] = frozenset(),
    faults: Sequence[Fault] = (),
) -> CardOffers:
    held = {seat.placement for seat in seats}
    holders = {(seat.placement, seat.holding.offered_strategy): seat.holder for seat in seats}
    # Before 1.36.2 the scheduler forgets the counters of a shared offer as soon as the pod is placed.
    uncounted = {p for p, strategy in holders if strategy or terms.layout is Layout.PLAIN}
    busy = {i.placement for i in card.instances if i.pids} - held
    # A process outside every instance takes the whole card, unless it is the card's own tenant.
    taken = bool(card.pids_on(card.whole)) and card.whole not in held
    withdrawal = terms.policy.withdrawal(card.vendor, card.address)
    possible = set() if withdrawal and withdrawal.is_foreign else set(_possible(card, terms))
    granted = terms.policy.access.namespaces(card.address)
    only_user = next(iter(granted)) if granted and len(granted) == 1 else None

    def has_failed(placement: Placement) -> bool:
        return any(fault.affects(card, placement) for fault in faults)

    def is_blocked(placement: Placement, strategy: Strategy | None) -> bool:
        if not in_service or any(fault.partition is None for fault in faults):
            return True
        # Blocking an allocated offer would overdraw its counters and stop the whole card.
        if (placement, strategy) in holders:
            return False
        if withdrawal:
            return True
        if (
            taken
            or card.address in closed
            or has_failed(placement)
            or card.rivals(placement, busy | uncounted)
        ):
            return True
        # An engine can run out through shares and exclusive holdings together.
        return bool(uncounted) and not uncounted.isdisjoint(card.rivals(placement, held))

    offers = []
    for placement, strategy in _in_order(card, held):
        holder = holders.get((placement, strategy))
        allowed = placement in possible and _is_allowed(card, placement, strategy, terms)
        # What is held stays listed whatever the policy has become, or its counters would be freed.
        if not allowed and not (holder and (strategy is None or terms.can_share)):
            continue
        failed = has_failed(placement)
        # Only held offers: a tainted one that the scheduler passes over can hide its neighbours.
        evicts = bool(holder) and failed and terms.policy.evict and terms.taints
        offer = Offer(
            placement,
            strategy,
            is_blocked(placement, strategy),
            held_by=only_user,
            checked_before_bind=terms.binding_conditions and (strategy is not None or granted is not None),
            evicts=evicts,
            granted=granted,
        )
        if strategy:
            offer = replace(
                offer,
                closed=not allowed
                or failed
                or not in_service
                or withdrawal is not None
                or not closed.isdisjoint((card.address, device_name(card, placement, strategy))),
                held_by=holder.namespace if holder and not terms.policy.allow_cross_namespace else only_user,
            )
        if evicts or not (offer.blocked and terms.layout is Layout.PLAIN):
            offers.append(offer)
    description = replace(
        card,
        pci=replace(card.pci, driver=None),
        minor=0,
        compute_mode=0,
        partitioned=False,
        partitioned_after_reset=False,
        instances=(),
        quotas=(),
        pids=(),
        passed_through=False,
    )
    return CardOffers(description, tuple(offers))


def _is_allowed(card: Card, placement: Placement, strategy: Strategy | None, terms: Terms) -> bool:
    kinds = terms.policy.kinds
    if card.vfio_only and (strategy or not terms.policy.vfio):
        return False
    if placement.is_partition and "mig" not in kinds:
        return False
    if strategy is None:
        return placement.is_partition or "card" in kinds
    # A whole card without MPS falls back to time-slicing; a partition cannot.
    return terms.shares(card, strategy) and (card.mps_supported or not placement.is_partition)


def _possible(card: Card, terms: Terms) -> list[Placement]:
    if terms.static or card.layout_fixed:
        if not card.partitioned:
            return [card.whole]
        if card.quotas:
            return []
        if card.instances or terms.policy.pinned or card.mode_fixed:
            return [i.placement for i in card.instances if i.compute_id is not None]
        return [card.whole]  # an empty card can still be switched back for a claim
    if card.mode_fixed:
        return list(card.partitions) if card.partitioned else [card.whole]
    return [card.whole, *card.partitions]


def _in_order(card: Card, held: Set[Placement]) -> list[tuple[Placement, Strategy | None]]:
    """The scheduler takes the first fit, so within a profile an idle instance goes before a new carve."""
    spare = {i.placement for i in card.instances if not i.pids and i.placement not in held}
    rank = {profile: n for n, profile in enumerate(dict.fromkeys(p.profile for p in card.partitions))}
    partitions = sorted(card.partitions, key=lambda p: (rank[p.profile], p not in spare))
    return [
        *((card.whole, strategy) for strategy in (None, *Strategy)),
        *((p, strategy) for strategy in (None, Strategy.MPS) for p in partitions),
    ]
