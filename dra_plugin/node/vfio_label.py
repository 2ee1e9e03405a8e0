"""Labels the node while it can pass a card through, for pods to select."""

import logging
from collections.abc import Callable

from dra_plugin.model.terms import VFIO_READY_LABEL
from dra_plugin.node.inventory import Slot
from dra_plugin.node.parts import Parts
from dra_plugin.threads import Deadline
from partition.errors import Unfit

log = logging.getLogger(__name__)

_CHECK_EVERY_S = 60.0  # a check can run modprobe


class VfioLabel:
    def __init__(self, parts: Parts, now: Callable[[], float]) -> None:
        self._parts = parts
        self._now = now
        self._checked: tuple[list[str], float] = ([], float("-inf"))
        self._problem: str | None = ""

    def keep(self, deadline: Deadline) -> None:
        is_ready = self._parts.cluster.terms(deadline).policy.vfio and self._qualifies()
        self._parts.cluster.set_label(VFIO_READY_LABEL, "true" if is_ready else None)

    def _qualifies(self) -> bool:
        addresses = [slot.pci.address for slot in self._parts.inventory.slots() if _may_leave(slot)]
        if addresses != self._checked[0] or self._now() >= self._checked[1] + _CHECK_EVERY_S:
            self._checked = (addresses, self._now())
            problem = self._find_problem(addresses)
            if problem and problem != self._problem:
                log.warning("This node is not labelled %s: %s", VFIO_READY_LABEL, problem)
            self._problem = problem
        return self._problem is None

    def _find_problem(self, addresses: list[str]) -> str | None:
        """None if any one card meets the requirements."""
        problem = "it has no card that can be passed through"
        for address in addresses:
            try:
                self._parts.passthrough.check(address)
            except Unfit as error:
                problem = str(error)
            else:
                return None
        return problem


def _may_leave(slot: Slot) -> bool:
    if slot.withdrawal and slot.withdrawal.is_foreign:
        return False
    return slot.vendor.can_rebind or bool(slot.card and slot.card.vfio_only)
