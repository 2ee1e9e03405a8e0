"""Keeps the node's slices equal to its offers, and restores them when the kubelet wipes them."""

import logging
import queue
import threading
from collections.abc import Callable

from dra_plugin import metrics
from dra_plugin.kube.api import Api, ApiError
from dra_plugin.kube.cluster import NODES, KubeCluster
from dra_plugin.kube.slices import SLICES, SliceWriter, slice_selector
from dra_plugin.kube.watch import Backoff, follow
from dra_plugin.model.claims import Json
from dra_plugin.model.offers import CardOffers
from dra_plugin.model.slices import slice_contents
from dra_plugin.model.terms import OFFERS_LABEL, PIN_LABEL, Terms
from dra_plugin.threads import Loops

log = logging.getLogger(__name__)

Offers = Callable[[Terms], list[CardOffers] | None]

_SETTLE_S = 0.05  # one prepare changes several things in a row


class Publisher:
    def __init__(self, api: Api, node: str, cluster: KubeCluster) -> None:
        self.has_published = False
        self._api = api
        self._node = node
        self._cluster = cluster
        self._writer = SliceWriter(api, node)
        self._wake = threading.Event()
        self._stale = threading.Event()  # the cluster may not be as it was last seen
        self._slice_events: queue.SimpleQueue[tuple[str, str | None]] = queue.SimpleQueue()
        self._node_seen: object = None
        self._terms: Terms | None = None
        self._published: list[CardOffers] | None = None
        self._versions: dict[str, str] = {}

    def wake(self) -> None:
        """The offers may have changed. It costs no request unless they have."""
        self._wake.set()

    def start(self, loops: Loops, offers: Offers) -> None:
        api, stopping = self._api, loops.stopping
        mine, me = slice_selector(self._node), f"metadata.name={self._node}"
        self._distrust()
        loops.start("publisher", lambda: self._run(offers, stopping))
        loops.start(
            "slice watch", lambda: follow(api, SLICES, mine, self._on_slice, self._distrust, stopping)
        )
        loops.start("node watch", lambda: follow(api, NODES, me, self._on_node, self._distrust, stopping))

    def _distrust(self) -> None:
        self._stale.set()
        self._wake.set()

    def _on_slice(self, change: str, metadata: Json) -> None:
        self._slice_events.put(
            (metadata["name"], None if change == "DELETED" else metadata["resourceVersion"])
        )
        self._wake.set()

    def _on_node(self, _change: str, metadata: Json) -> None:
        labels = metadata.get("labels", {})
        seen = (metadata["uid"], labels.get(OFFERS_LABEL), labels.get(PIN_LABEL))
        if seen != self._node_seen:
            self._node_seen = seen
            self._distrust()

    def _run(self, offers: Offers, stopping: threading.Event) -> None:
        backoff = Backoff()
        while self._wake.wait() and not stopping.wait(_SETTLE_S):
            self._wake.clear()
            try:
                self._publish(offers)
                backoff.reset()
            except ApiError as error:
                metrics.PUBLISH_ERRORS.inc()
                log.warning("Publishing failed and will be tried again: %s", error)
                self._distrust()
                stopping.wait(backoff.next())

    def _publish(self, offers: Offers) -> None:
        latest = dict(self._slice_events.get() for _ in range(self._slice_events.qsize()))
        touched = any(self._versions.get(name) != version for name, version in latest.items())
        if (
            self._terms
            and not touched
            and not self._stale.is_set()
            and offers(self._terms) == self._published
        ):
            return
        self._stale.clear()
        # Before every write: a slice made for yesterday's gates could lose its counters.
        self._terms = self._cluster.learn()
        cards = self._published = offers(self._terms)
        if cards is None:
            return
        before = self._versions
        self._versions = self._writer.sync(self._cluster.node_uid, slice_contents(cards, self._terms.layout))

        blocked = [offer.blocked for card in cards for offer in card.offers]
        metrics.OFFERS.labels("open").set(blocked.count(False))
        metrics.OFFERS.labels("blocked").set(blocked.count(True))
        if self._versions != before or not self.has_published:
            counts = (len(blocked), blocked.count(True), len(self._versions), self._terms.layout.value)
            log.info("Published %d offers (%d blocked) in %d slices, %s layout", *counts)
        self.has_published = True
