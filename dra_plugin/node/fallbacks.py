"""Finds why a claim got no card on this node."""

from dataclasses import replace

from dra_plugin.model.claims import Json, fallbacks_of
from dra_plugin.model.fallbacks import Fallback, Prospect, absence
from dra_plugin.model.terms import Terms
from dra_plugin.node.inventory import Slot
from dra_plugin.node.parts import Parts


def explained_fallbacks(parts: Parts, claim: Json, terms: Terms) -> tuple[Fallback, ...]:
    if not (fallbacks := fallbacks_of(claim)):
        return ()
    board, _ = parts.admission.judge(terms)

    def prospect(slot: Slot) -> Prospect:
        card, address = slot.card, slot.pci.address
        has_process = bool(card and (card.pids or any(instance.pids for instance in card.instances)))
        return Prospect(
            is_granted=not board.objection(address, claim["metadata"]["namespace"]),
            is_in_service=bool(
                card and not (slot.problem or slot.withdrawal) and not slot.faults_on(card.whole)
            ),
            is_busy=has_process or (address in board.cards and bool(board.seats(address))),
        )

    reason = absence([prospect(slot) for slot in parts.inventory.slots()], not terms.policy.access.is_blind)
    return tuple(replace(fallback, reason=reason) for fallback in fallbacks)
