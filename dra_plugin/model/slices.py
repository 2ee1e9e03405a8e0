"""Lays a node's offers out in slices, within the API server's limits."""

import math
from collections.abc import Sequence

from dra_plugin.model.claims import Json
from dra_plugin.model.devices import NO_CARD, counted_device, counter_set, device
from dra_plugin.model.names import NO_GPU, card_name
from dra_plugin.model.offers import CardOffers
from dra_plugin.model.slices_1_34 import combined_slice, order_without_pads, padded_slice
from dra_plugin.model.terms import Layout, Terms

_MAX_DEVICES = 128
_MAX_COUNTED_DEVICES = 64  # or tainted ones
_MAX_COUNTER_SETS = 8
_MAX_PODS = 110  # the kubelet's default


def slice_contents(cards: Sequence[CardOffers], layout: Layout) -> dict[str, Json]:
    """The devices and counters of each slice, by a key that stays the same while the cards do."""
    cards = [offered for offered in cards if offered.offers]
    if layout is Layout.PLAIN:
        devices = [device(card, offer) for card, offer in order_without_pads(cards)]
        tainted = any("taints" in entry for entry in devices)
        return _spread("devices", "devices", devices, _MAX_COUNTED_DEVICES if tainted else _MAX_DEVICES)
    counter_sets = [counter_set(offered.card) for offered in cards if layout is Layout.SPLIT]
    contents = _spread("counters", "sharedCounters", counter_sets, _MAX_COUNTER_SETS)
    return contents | _of_cards(cards, layout)


def changed_contents(
    before: Sequence[CardOffers], after: Sequence[CardOffers], layout: Layout
) -> dict[str, Json] | None:
    """Those of the cards whose offers have changed. None if more than their own slices could differ."""
    if layout is Layout.PLAIN or len(before) != len(after):
        return None
    changed = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
    if any(old.card != new.card or len(old.offers) != len(new.offers) for old, new in changed):
        return None
    return _of_cards([new for _, new in changed], layout)


def _of_cards(cards: Sequence[CardOffers], layout: Layout) -> dict[str, Json]:
    if layout is Layout.COMBINED:
        return {card_name(offered.card.address): combined_slice(offered) for offered in cards}
    contents: dict[str, Json] = {}
    for offered in cards:
        devices = [counted_device(offered.card, offer) for offer in offered.offers]
        contents |= _spread(card_name(offered.card.address), "devices", devices, _MAX_COUNTED_DEVICES)
    return contents


def no_gpu_contents(terms: Terms) -> dict[str, Json]:
    """What an optional pod gets in place of a card. Where no device can be shared there are many."""
    if not terms.policy.optional:
        return {}
    entry = {"name": NO_GPU, "attributes": NO_CARD | {"noGPU": {"bool": True}}}
    if not terms.can_share:
        return {
            NO_GPU: {"devices": [entry, *(entry | {"name": f"{NO_GPU}-{n}"} for n in range(1, _MAX_PODS))]}
        }
    devices = [entry | {"allowMultipleAllocations": True}]
    return {
        NO_GPU: padded_slice(NO_GPU, [], devices) if terms.layout is Layout.COMBINED else {"devices": devices}
    }


def _spread(key: str, field: str, items: list[Json], limit: int) -> dict[str, Json]:
    """Evenly, so that no slice is left short. From 1.36 slices are searched in the order of their names."""
    count = math.ceil(len(items) / limit)
    return {
        f"{key}-{n}": {field: items[n * len(items) // count : (n + 1) * len(items) // count]}
        for n in range(count)
    }
