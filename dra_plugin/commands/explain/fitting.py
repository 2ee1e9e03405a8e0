"""Whether matching devices are free, one by one and together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction

from dra_plugin.commands.explain.devices import Amounts, Device, Key, Stock
from dra_plugin.commands.explain.grants import Rights
from dra_plugin.commands.explain.matching import asked_capacity
from dra_plugin.model.claims import Json
from dra_plugin.model.devices import FAILED_TAINT
from dra_plugin.model.names import QUOTAS

_MAX_STEPS = 50_000


class State(Enum):
    FREE = "free"
    UNGRANTED = "not granted to the namespace"
    FOREIGN = "shared within another namespace"
    HELD = "held, or overlapping a device that is held"
    FULL = "shared, with too little left"
    NO_QUOTA = "on a card that has as many quotas as it can have"
    CLOSED = "closed to further shares for now"
    IN_USE = "withdrawn while a process or a share uses the card"
    FAILED = "out of service: the card has failed or has no driver"
    WITHDRAWN = "withdrawn: the card has failed, has no driver, or runs a process outside Kubernetes"
    ON_PURPOSE = "on a card that is withdrawn on purpose"
    FAILED_OR_PAUSED = "withdrawn: the card has failed, or is closed briefly to turn an ungranted claim away"
    TAINTED = "tainted, and the request does not tolerate it"


@dataclass(frozen=True)
class Want:
    """One request or subrequest, and the devices that would do."""

    claim: str
    name: str
    request: Json
    devices: Sequence[Device]
    constraints: Sequence[Json] = ()

    @property
    def takes_all(self) -> bool:
        return self.request.get("allocationMode") == "All"

    @property
    def same_attributes(self) -> list[str]:
        names = {self.name, self.name.partition("/")[0]}
        applying = (c for c in self.constraints if not c.get("requests") or names & set(c["requests"]))
        return [c["matchAttribute"] for c in applying if c.get("matchAttribute")]


def state_of(device: Device, request: Json, stock: Stock, rights: Rights) -> State:
    if not rights.allows(device):
        return State.UNGRANTED
    taints = [t for t in device.spec.get("taints") or [] if not _is_tolerated(t, request)]
    if taints:
        return State.FAILED if any(t["key"] == FAILED_TAINT["key"] for t in taints) else State.TAINTED
    is_allocated = device.key in stock.allocated
    if stock.is_blocked(device):
        if (failed := stock.has_failed(device)) or is_allocated:
            return State.FAILED_OR_PAUSED if device.is_restricted else State.FAILED
        if any(stock.used.get(name) for name in device.counters):
            return State.HELD
        return State.WITHDRAWN if failed is None else State.IN_USE
    if is_allocated and request.get("adminAccess"):
        return State.FREE
    if not device.is_shared if is_allocated else not _has_room(device.counters, stock.used, stock):
        return State.HELD
    share = device.share(asked_capacity(request))
    if not _has_room(share, stock.used, stock):
        quotas = {name: need for name, need in share.items() if name[-1] == QUOTAS}
        return State.FULL if _has_room(quotas, stock.used, stock) else State.NO_QUOTA
    if device.held_by not in (None, rights.namespace):
        return State.FOREIGN
    return State.CLOSED if device.is_closed else State.FREE


def fit(choices: Sequence[Sequence[Want]], stock: Stock, idle: bool = False) -> bool | None:
    """Whether one node has devices for one want of each choice; None if the search is too long.

    Where releases differ it allows more, so that False holds for all. `idle` leaves out all allocations.
    """
    by_node: dict[int, dict[str, list[Device]]] = {}
    for want in (want for choice in choices for want in choice):
        grouped = by_node[id(want)] = defaultdict(list)
        for device in want.devices:
            grouped[device.node].append(device)
    search = _Search(stock, idle)
    try:
        for node in sorted({node for grouped in by_node.values() for node in grouped}):
            here = [
                [(w, by_node[id(w)][node] + (by_node[id(w)][""] if node else [])) for w in c] for c in choices
            ]
            if search.choose(here):
                return True
    except _TooLong:
        return None
    return False


class _TooLong(Exception):
    pass


class _Search:
    def __init__(self, stock: Stock, idle: bool) -> None:
        self._stock = stock
        self._used: Amounts = defaultdict(Fraction, {} if idle else stock.used)
        self._allocated: set[Key] = set() if idle else stock.allocated
        self._chosen: list[tuple[Want, Device]] = []
        self._steps = 0

    def choose(self, choices: Sequence[Sequence[tuple[Want, list[Device]]]]) -> bool:
        if not choices:
            return True
        for want, devices in choices[0]:
            count = max(len(devices), 1) if want.takes_all else want.request.get("count", 1)
            if any(self.choose(choices[1:]) for _ in self._sets(want, devices, count)):
                return True
        return False

    def _sets(self, want: Want, devices: list[Device], count: int) -> Iterator[None]:
        """Stops at each set of devices, with that set taken."""
        if count == 0:
            yield
            return
        for index, device in enumerate(devices):
            self._steps += 1
            if self._steps > _MAX_STEPS or len(self._chosen) > 128:
                raise _TooLong
            need = self._need(want, device)
            if need is None or not _has_room(need, self._used, self._stock):
                continue
            self._chosen.append((want, device))
            self._add(need, 1)
            may_repeat = device.is_shared and not want.takes_all  # before 1.36
            yield from self._sets(want, devices[index + (not may_repeat) :], count - 1)
            self._add(need, -1)
            self._chosen.pop()

    def _need(self, want: Want, device: Device) -> Amounts | None:
        for name in want.same_attributes:
            peers = [d for w, d in self._chosen if w.claim == want.claim and name in w.same_attributes]
            value = device.attribute(name)
            if value is None or any(peer.attribute(name) != value for peer in peers):
                return None
        if want.request.get("adminAccess"):
            return {}
        if device.key in self._allocated or any(other is device for _, other in self._chosen):
            return device.share(asked_capacity(want.request)) if device.is_shared else None
        # What a blocked offer really uses is not published, so it is taken to fit.
        counters = {} if self._stock.is_blocked(device) else device.counters
        return counters | device.share(asked_capacity(want.request))

    def _add(self, need: Amounts, sign: int) -> None:
        for name, value in need.items():
            self._used[name] += sign * value


def _has_room(need: Amounts, used: Mapping[tuple[str, ...], Fraction], stock: Stock) -> bool:
    return all(used.get(name, 0) + value <= stock.totals.get(name, 0) for name, value in need.items())


def _is_tolerated(taint: Json, request: Json) -> bool:
    return taint["effect"] not in ("NoSchedule", "NoExecute") or any(
        toleration.get("effect") in (None, "", taint["effect"])
        and toleration.get("key") in (None, "", taint["key"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
        for toleration in request.get("tolerations") or []
    )
