"""What must be put right at start before any card is handed out: unreadable records, and stale specs."""

import contextlib
import logging
import threading
from dataclasses import replace

from dra_plugin.model.claims import ClaimRef, Json, fallbacks_of, holdings_of, name_in_pod
from dra_plugin.model.holdings import Holding
from dra_plugin.model.refusal import Reason, Refusal
from dra_plugin.model.terms import Policy
from dra_plugin.model.usage import with_usage
from dra_plugin.node.parts import Parts
from dra_plugin.node.records import ClaimRecord
from dra_plugin.threads import Deadline

log = logging.getLogger(__name__)

_ATTEMPT_S = 60.0


class Recovery:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._done = threading.Event()
        self._obstacle = "an unreadable record is being rebuilt from the API server"

    @property
    def is_done(self) -> bool:
        return self._done.is_set()

    def wait(self, deadline: Deadline) -> None:
        if not self._done.wait(deadline.left):
            raise Refusal(Reason.UNAVAILABLE, self._obstacle)

    def attempt(self) -> bool:
        parts = self._parts
        try:
            if parts.ledger.unreadable:  # any card might be held
                rebuild_unreadable(parts, Deadline(_ATTEMPT_S))
        except (Refusal, OSError) as error:
            log.error("No claim is served until the unreadable records are rebuilt: %s", error)
            return False
        try:  # numbers from an earlier boot could open another card
            parts.specs.remove_all_but({r.uid for r in parts.ledger.records() if parts.is_running(r)})
        except OSError as error:
            self._obstacle = f"the node could not remove a stale file: {error}"
            log.error("No claim is served yet: %s", self._obstacle)
            return False
        self._done.set()
        return True


def rebuild_unreadable(parts: Parts, deadline: Deadline) -> None:
    """The file's name gives the UID, and the claim its devices. What a vanished claim left on a card
    counts as foreign from here on: left alone while busy, replaced when idle and in the way."""
    uids = list(parts.ledger.unreadable)
    claims = {claim["metadata"]["uid"]: claim for claim in parts.cluster.claims_with(uids, deadline)}
    terms = parts.cluster.terms(deadline)
    for slot in parts.inventory.slots():
        slot.tried.wait(deadline.left)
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
            _restore(parts, ref, claims[uid], holdings, terms.policy)


def _restore(parts: Parts, ref: ClaimRef, claim: Json, holdings: tuple[Holding, ...], policy: Policy) -> None:
    cards = parts.inventory.cards()
    resolved, lenient = None, replace(policy, allow_burst=True, vfio=True, vfio_namespaces=frozenset())
    if all(holding.card in cards for holding in holdings):
        with contextlib.suppress(Refusal):  # what was allowed when it was prepared still stands
            resolved = with_usage(claim, holdings, cards, lenient)
    record = ClaimRecord(ref.uid, ref.namespace, ref.name, resolved or holdings, parts.hardware.boot_id)
    parts.ledger.replace_unreadable(
        ref.uid, replace(record, name_in_pod=name_in_pod(claim), fallbacks=fallbacks_of(claim))
    )
    # Without its limits it holds its devices, but gets no spec until it is prepared again.
    if resolved is not None:
        parts.ledger.mark_complete(ref.uid)
