"""The interface behind which each vendor's cards are handled."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from partition.cards import Card, PciDevice, Placement, Quota
from partition.health import Health


@dataclass(frozen=True)
class DeviceNode:
    """A character device, by number: it need not exist on the host."""

    path: str
    major: int
    minor: int
    mode: int = 0o666


@dataclass(frozen=True)
class Mount:
    host_path: str
    container_path: str
    writable: bool = False


@dataclass(frozen=True)
class Edits:
    """What a container needs. A hook is a host program and its arguments."""

    env: tuple[str, ...] = ()
    nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    hooks: tuple[tuple[str, ...], ...] = ()  # run in the container's namespaces as it is made
    host_hooks: tuple[tuple[str, ...], ...] = ()  # run in the host's, once it has a cgroup


class Vendor(Protocol):
    """Every method is thread-safe, ends within a deadline, and fails with a `HardwareError`.

    The caller keeps calls on one card apart. Those that change a card return a new reading of it.
    """

    name: str
    can_rebind: bool  # it can hand its cards to vfio-pci

    def recognises(self, device: PciDevice) -> bool: ...

    def unlisted(self) -> list[PciDevice]:
        """Its cards that the bus does not show. Asked at every scan, so it is cheap; it never fails."""

    def examine(self, device: PciDevice, aside: bool = False) -> tuple[Card | None, Health]:
        """A reading, or None if it gives none. With `aside` it is not kept open, so it can be reset."""

    def glance(self, addresses: Sequence[str]) -> dict[str, bool]:
        """Whether each card is as it was last examined; one of which that is not known is left out.

        It takes no event away, opens nothing, and may overlap with other calls on the cards.
        """

    def watch(self, deaf: Callable[[], None]) -> None:
        """Call `deaf` when health events stop being heard until each card is examined again."""

    def describe_unseen(self, device: PciDevice) -> Card:
        """What the bus alone tells of a card that is on a VFIO driver."""

    def set_partitioned(self, card: Card, enabled: bool) -> Card:
        """Switch the mode of an empty card. A failure leaves no change pending."""

    def create(self, card: Card, placement: Placement) -> Card:
        """Make the partition, or complete an idle one that is there."""

    def destroy(self, card: Card, placement: Placement) -> Card:
        """Remove the partition if it is there, unless a process runs on it."""

    def create_quota(self, card: Card, quota: Quota) -> Card:
        """Make it and then name it. If that is cut short, one without a name may be left."""

    def remove_quota(self, card: Card, quota: Quota) -> Card:
        """Remove one of `card.quotas` if it is still there. Raises `Busy` if it is in use."""

    def set_compute_mode(self, card: Card, mode: int) -> Card: ...

    def time_slice(self, card: Card) -> str:
        """One of `TIME_SLICES`. Too slow to be part of every reading."""

    def set_time_slice(self, card: Card, length: str) -> None: ...

    def device_uuid(self, card: Card, placement: Placement) -> str:
        """The name by which compute programs know a placement that exists."""

    def limit_memory(self, device: PciDevice, cgroup: str, soft: int, hard: int) -> None:
        """Limit a cgroup, given below the cgroup root, in bytes. Fails unless that reads back."""

    def driver_edits(self) -> Edits:
        """What every container with one of this vendor's cards needs: all of it, or an error."""

    def device_edits(self, card: Card, placement: Placement) -> Edits:
        """What opens this placement, which exists, and no other."""

    def quota_edits(self, card: Card, quota: Quota) -> Edits:
        """What opens this one of `card.quotas`, and no other."""

    def observer_edits(self, card: Card) -> Edits:
        """What a monitor needs to watch the card in any layout."""

    def check_can_leave(self, card: Card) -> None:
        """Raise if something inside the kernel would hold the card on its driver."""

    def card_nodes(self, card: Card) -> list[DeviceNode]:
        """Those by which a process holds the card, where sysfs does not list them."""

    def lets_go(self, pid: int) -> bool:
        """Whether this holder is one that `let_go` or turning persistence off removes."""

    def let_go(self) -> AbstractContextManager[None]:
        """Within it the plugin holds none of this vendor's cards open, and calls on them wait."""

    def is_persistent(self, card: Card) -> bool: ...

    def set_persistent(self, card: Card, enabled: bool) -> None: ...

    def close(self) -> None: ...
