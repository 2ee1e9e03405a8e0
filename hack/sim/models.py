"""The card models, and the notation that lists a node's cards."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hack.sim.errors import SimError

MAX_CARDS = 32  # the driver's table of capability minors ends there


@dataclass(frozen=True)
class Profile:
    name: str
    number: int  # the argument of GetGpuInstanceProfileInfo
    id: int
    slices: int
    max_instances: int
    memory_mib: int
    sm_count: int
    copy_engines: int
    decoders: int
    encoders: int
    jpeg: int
    ofa: int
    size: int
    starts: tuple[int, ...]


@dataclass(frozen=True)
class Model:
    key: str
    name: str
    device_id: int
    memory_mib: int
    compute_capability: str
    architecture: str
    has_encoder: bool
    units: int  # of placement
    profiles: tuple[Profile, ...]  # empty without MIG; the smallest comes first


def _model(key: str, row: dict[str, Any]) -> Model:
    row.pop("caveats", None)
    profiles = tuple(Profile(**{**p, "starts": tuple(p["starts"])}) for p in row.pop("profiles"))
    return Model(key=key, device_id=int(row.pop("device_id"), 16), profiles=profiles, **row)


MODELS = {
    key: _model(key, row)
    for key, row in json.loads(Path(__file__).with_name("gpu-models.json").read_text())["models"].items()
}


@dataclass(frozen=True)
class DrmModel:
    """A card of another vendor."""

    key: str
    name: str
    vendor_id: int
    device_id: int
    pci_class: int
    driver: str
    memory_mib: int = 0  # where sysfs shows it
    module_version: str | None = None  # most of the kernel's own modules have none


DRM_MODELS = {
    model.key: model
    for model in (
        DrmModel("MI300X", "AMD Instinct MI300X OAM", 0x1002, 0x74A1, 0x120000, "amdgpu", 196592, "6.12.12"),
        DrmModel("Arc-A770", "Arc A770", 0x8086, 0x56A0, 0x030000, "i915"),
        DrmModel("virtio", "Virtio GPU", 0x1AF4, 0x1050, 0x038000, "virtio-pci", module_version="1"),
        DrmModel("MXC500", "MXC500", 0x9999, 0x4001, 0x038000, "metax"),
    )
}


def parse_gpus(gpus: str) -> list[Model | DrmModel]:
    """One model for each card in a list such as "H100-80GB:2,T4", or "none"."""
    if gpus == "none":
        return []
    known: dict[str, Model | DrmModel] = {**MODELS, **DRM_MODELS}
    cards: list[Model | DrmModel] = []
    for item in gpus.split(","):
        key, colon, count = item.strip().partition(":")
        if key not in known:
            raise SimError(f"unknown GPU model {key!r}; the models are {', '.join(known)}")
        if colon and not (count.isdecimal() and int(count) > 0):
            raise SimError(f"the count in {item!r} must be a positive number")
        if len(cards) + int(count or 1) > MAX_CARDS:
            raise SimError(f"a node has at most {MAX_CARDS} cards")
        cards += [known[key]] * int(count or 1)
    return cards
