"""The `Vendor` for NVIDIA cards."""

import os
import threading
import time

from partition.cards import Card, PciDevice, Placement
from partition.discovery import drm_nodes
from partition.errors import HardwareError, Hung, NoDriver, Unreachable
from partition.host import Host
from partition.nvidia import device_nodes
from partition.nvidia.driver_files import DriverFiles, link_hook
from partition.nvidia.target import Target
from partition.vendor import Edits
from partition.worker import Worker

_VENDOR_ID = 0x10DE
# NVML calls have been seen to take 10 s under load, and the kubelet waits for 45.
_CALL_DEADLINE_S = 30.0
# An NVML session keeps its first view of the cards: only a new one sees a card that has come back.
_RETRY_SESSION_S = 30.0
_EXIT_WAIT_S = 2.0


class Nvidia:
    def __init__(self, host: Host, hook: str | None, call_deadline_s: float = _CALL_DEADLINE_S) -> None:
        """`hook` is the host's path of nvidia-cdi-hook, if it has one."""
        self._host = host
        self._hook = hook
        self._call_deadline_s = call_deadline_s
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._loaded: object = None
        self._hung: dict[str, Worker] = {}  # by the address of the card that it hung on

    def recognises(self, device: PciDevice) -> bool:
        return device.vendor_id == _VENDOR_ID

    def read(self, device: PciDevice) -> Card:
        return self._call("read", device)

    def set_partitioned(self, card: Card, enabled: bool) -> Card:
        return self._call("set_mode", card.pci, enabled)

    def create(self, card: Card, placement: Placement) -> Card:
        return self._call("create", card.pci, placement)

    def destroy(self, card: Card, placement: Placement) -> Card:
        return self._call("destroy", card.pci, placement)

    def driver_edits(self) -> Edits:
        files = DriverFiles(self._host)
        edits = files.edits(self._hook)
        return Edits(
            # CUDA images set this to "all", which NVIDIA's container runtime would honour.
            env=("NVIDIA_VISIBLE_DEVICES=void",),
            nodes=tuple(device_nodes.control_nodes(self._host, files)),
            mounts=edits.mounts,
            hooks=edits.hooks,
        )

    def device_edits(self, card: Card, placement: Placement) -> Edits:
        parent = device_nodes.card_node(self._host, card)
        if placement.is_partition:
            instance = card.instance_at(placement)
            if instance is None:
                raise HardwareError(f"{placement} does not exist on card {card.address}")
            return Edits(nodes=(parent, *device_nodes.instance_nodes(self._host, card, instance)))
        drm = drm_nodes(self._host, card.address)
        links = [
            f"../{os.path.basename(node.path)}::/dev/dri/by-path/pci-{card.address}-"
            + ("render" if "render" in node.path else "card")
            for node in drm
        ]
        return Edits(
            nodes=(parent, *drm), hooks=(link_hook(self._hook, links),) if self._hook and links else ()
        )

    def observer_edits(self, card: Card) -> Edits:
        nodes = [device_nodes.card_node(self._host, card)]
        if card.partition_technology:
            nodes.append(device_nodes.capability_node(self._host, "mig/monitor"))
        return Edits(nodes=tuple(nodes))

    def close(self) -> None:
        with self._lock:
            if self._worker:
                self._worker.retire()

    def _call(self, function: str, device: PciDevice, *args: object) -> Card:
        if device.driver != "nvidia":
            bound = f"is bound to {device.driver}, not to nvidia" if device.driver else "has no driver bound"
            raise NoDriver(f"card {device.address} {bound}")
        if (hung := self._hung.get(device.address)) and not hung.wait_for_end(_EXIT_WAIT_S):
            raise Hung(f"an earlier call on card {device.address} is still stuck in the driver")
        library, worker = self._current_worker()
        try:
            card: Card = worker.call(function, Target(library, device, self._host.bare_metal), *args)
        except Hung:
            self._hung[device.address] = worker
            raise
        except Unreachable:
            if time.monotonic() - worker.started > _RETRY_SESSION_S:
                worker.retire()
            raise
        return card

    def _current_worker(self) -> tuple[str, Worker]:
        """A worker for the driver that is loaded now."""
        try:
            library = DriverFiles(self._host).nvml()
            # The module's folder is made anew at each load, even of the same version.
            loaded = (library, library.stat().st_ino, (self._host.sys / "module/nvidia").stat().st_ino)
        except (NoDriver, OSError) as error:
            self.close()
            raise NoDriver(str(error)) from None
        with self._lock:
            if self._worker and loaded != self._loaded:
                self._worker.retire()
            if self._worker is None or self._worker.retired:
                self._worker = Worker("partition.nvidia.nvml", self._call_deadline_s)
                self._loaded = loaded
            return str(library), self._worker
