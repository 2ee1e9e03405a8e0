"""WSL2: Windows keeps the cards, and lends /dev/dxg and its driver store."""

import zlib
from pathlib import Path

from hack.sim import build, cards, driver_files, files, health, processes, sysfs
from hack.sim.state import Host, State

RELEASE = "6.6.87.2-microsoft-standard-WSL2"
_DXG_MINOR = 127  # c/session.c has it too
_FOLDER = "usr/lib/wsl"
_STORE = {
    "libnvidia-ml.so.1": build.NVML,
    "libnvidia-ml_loader.so": build.NVML,
    "libcuda.so.1.1": "libcuda",
    "libcuda_loader.so": "libcuda",
    "libnvidia-ptxjitcompiler.so.1": "libnvidia-ptxjitcompiler",
    "libnvdxgdmal.so.1": "libnvdxgdmal",
    "nvidia-smi": "nvidia-smi",
}
_SMI = """#!/bin/sh
# Stands for WSL's own entries in PATH and in the loader's cache.
wsl=$(dirname "$0")/../lib/wsl
LD_LIBRARY_PATH=$wsl/drivers/{store}:$wsl/lib exec "$wsl/drivers/{store}/nvidia-smi" "$@"
"""


def boot(root: Path, host: Host) -> None:
    files.write(root / "proc/sys/kernel/osrelease", f"{RELEASE}\n")
    files.write(root / "sys/class/misc/dxg/dev", f"{host.misc_major}:{_DXG_MINOR}\n")
    files.make_node(root / "dev/dxg", host.misc_major, _DXG_MINOR)
    files.remove(root / "dev/dri")
    files.write(root / _FOLDER / "lib/libdxcore.so", (build.artefacts() / "libdxcore").read_bytes(), 0o755)
    files.write(root / _FOLDER / "drivers/netrtwlane.inf_amd64_0d3a5c1e9b7f2468/netrtwlane.inf", "")


def populate(sys: Path, count: int) -> None:
    files.write(sys / "fs/cgroup/cgroup.controllers", sysfs.CGROUP_CONTROLLERS)
    sysfs.add_driver(sys, "dxgkrnl")
    for number in range(max(count, 1)):  # Windows always has an adapter, if only in software
        sysfs.add_hyperv_function(sys, 0x5D2E + number, sysfs.Kind(0x1414, 0x008E, 0x030200), "dxgkrnl")


def install(root: Path, version: str) -> None:
    """The stores of earlier drivers stay, as on Windows."""
    name = f"nv_dispi.inf_amd64_{zlib.crc32(version.encode()):016x}"
    store = root / _FOLDER / "drivers" / name
    for file_name, artefact in _STORE.items():
        files.write(store / file_name, driver_files.as_of(version, artefact), 0o755)
    for file_name in ("nvcubins.bin", "nv_dispi.inf"):
        files.write(store / file_name, "simulated\n")
    files.write(root / "usr/bin/nvidia-smi", _SMI.format(store=name), 0o755)


def uninstall(root: Path) -> None:
    files.remove(*root.glob(f"{_FOLDER}/drivers/nv_dispi.*"), root / "usr/bin/nvidia-smi")


def load(state: State, version: str) -> None:
    with state.change_host() as host:
        host.driver = version.encode()
        host.generation += 1
        for slot in range(host.cards):
            with state.change_card(slot) as card:
                card.bound = 1
                health.reset(card)
            host.counter += 1
            host.binding[slot] = host.counter


def unload(root: Path, state: State) -> None:
    with state.change_host() as host:
        host.driver = b""
    for slot in range(host.cards):
        with state.change_card(slot) as card:
            processes.hide(root, card.monitor, *cards.end_processes(card))
            cards.unbind(state, card)
