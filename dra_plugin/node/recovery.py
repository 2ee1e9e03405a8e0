"""Rebuilds unreadable claim records. Until then any card might be held, so none is handed out."""

import contextlib
import logging

from dra_plugin.model.claims import ClaimRef, holdings_of, name_in_pod
from dra_plugin.model.refusal import Refusal
from dra_plugin.model.usage import with_usage
from dra_plugin.node.parts import Parts
from dra_plugin.node.records import ClaimRecord
from dra_plugin.threads import Deadline

log = logging.getLogger(__name__)


def rebuild_unreadable(parts: Parts, deadline: Deadline) -> None:
    """The file's name gives the UID, and the claim its devices. What a vanished claim left on a card
    counts as foreign from here on: left alone while busy, replaced when idle and in the way."""
    uids = list(parts.ledger.unreadable)
    claims = {claim["metadata"]["uid"]: claim for claim in parts.cluster.claims_with(uids, deadline)}
    terms = parts.cluster.terms(deadline)
    for slot in parts.inventory.slots():
        slot.tried.wait(deadline.left)
    cards = parts.inventory.cards()
    for uid in uids:
        metadata = claims.get(uid, {}).get("metadata", {})
        ref = ClaimRef(metadata.get("namespace", ""), metadata.get("name", ""), uid)
        try:
            holdings = holdings_of(ref, claims.get(uid), parts.pool, terms.static)
        except Refusal:
            log.warning("The unreadable record %s belongs to no claim allocated here; it is dropped", uid)
            parts.ledger.replace_unreadable(uid, None)
        else:
            log.warning("The record of claim %s is rebuilt from the API server", ref)
            with contextlib.suppress(Refusal, KeyError):  # without its card or settings it still holds
                holdings = with_usage(claims[uid], holdings, cards, terms.policy)
            alias = name_in_pod(claims[uid])
            record = ClaimRecord(
                uid, ref.namespace, ref.name, holdings, parts.hardware.boot_id, name_in_pod=alias
            )
            parts.ledger.replace_unreadable(uid, record)
