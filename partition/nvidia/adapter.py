"""The `Vendor` for NVIDIA cards."""

import os
import threading
import time
from typing import cast

from partition.cards import Card, PciDevice, Placement
from partition.discovery import drm_nodes
from partition.errors import HardwareError, Hung, NoDriver, Unreachable
from partition.host import Host
from partition.nvidia import device_nodes, time_slicing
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
_FIRST_WITH_MEMORY_LIMITS = 615


class Nvidia:
    def __init__(
        self,
        host: Host,
        hook: str | None,
        call_deadline_s: float = _CALL_DEADLINE_S,
        has_limit_hook: bool = False,
    ) -> None:
        """`hook` is the host's path of nvidia-cdi-hook, if it has one."""
        self._host = host
        self._hook = hook
        self._has_limit_hook = has_limit_hook
        self._call_deadline_s = call_deadline_s
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._loaded: object = None
        self._hung: dict[str, Worker] = {}  # by the address of the card that it hung on

    def recognises(self, device: PciDevice) -> bool:
        return device.vendor_id == _VENDOR_ID

    def read(self, device: PciDevice) -> Card:
        return self._card_call("read", device)

    def set_partitioned(self, card: Card, enabled: bool) -> Card:
        return self._card_call("set_mode", card.pci, enabled)

    def create(self, card: Card, placement: Placement) -> Card:
        return self._card_call("create", card.pci, placement)

    def destroy(self, card: Card, placement: Placement) -> Card:
        return self._card_call("destroy", card.pci, placement)

    def set_compute_mode(self, card: Card, mode: int) -> Card:
        return self._card_call("set_compute_mode", card.pci, mode)

    def time_slice(self, card: Card) -> str:
        return time_slicing.read(DriverFiles(self._host), card)

    def set_time_slice(self, card: Card, length: str) -> None:
        time_slicing.write(DriverFiles(self._host), card, length)

    def device_uuid(self, card: Card, placement: Placement) -> str:
        return str(self._call("partition_uuid", card.pci, placement)) if placement.is_partition else card.uuid

    def limit_memory(self, device: PciDevice, cgroup: str, soft: int, hard: int) -> None:
        self._call("limit_memory", device, f"{self._host.sys_root}/fs/cgroup{cgroup}", soft, hard)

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

    def _card_call(self, function: str, device: PciDevice, *args: object) -> Card:
        return cast(Card, self._call(function, device, *args))

    def _call(self, function: str, device: PciDevice, *args: object) -> object:
        if device.driver != "nvidia":
            bound = f"is bound to {device.driver}, not to nvidia" if device.driver else "has no driver bound"
            raise NoDriver(f"card {device.address} {bound}")
        if (hung := self._hung.get(device.address)) and not hung.wait_for_end(_EXIT_WAIT_S):
            raise Hung(f"an earlier call on card {device.address} is still stuck in the driver")
        files, library, worker = self._current_worker()
        has_mps = files.program("nvidia-cuda-mps-control") is not None
        target = Target(library, device, self._host.bare_metal, has_mps, self._limits_memory(files))
        try:
            return worker.call(function, target, *args)
        except Hung:
            self._hung[device.address] = worker
            raise
        except Unreachable:
            if time.monotonic() - worker.started > _RETRY_SESSION_S:
                worker.retire()
            raise

    def _limits_memory(self, files: DriverFiles) -> bool:
        branch = files.version.partition(".")[0]
        new_enough = branch.isdigit() and int(branch) >= _FIRST_WITH_MEMORY_LIMITS
        return (
            self._has_limit_hook and new_enough and (self._host.sys / "fs/cgroup/cgroup.controllers").exists()
        )

    def _current_worker(self) -> tuple[DriverFiles, str, Worker]:
        """A worker for the driver that is loaded now."""
        try:
            files = DriverFiles(self._host)
            library = files.nvml()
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
            return files, str(library), self._worker
