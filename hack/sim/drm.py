"""Cards of other vendors than NVIDIA, as their kernel drivers show them."""

import json
import zlib
from pathlib import Path

from hack.sim import files, kernel, sysfs
from hack.sim.models import DRM_MODELS, DrmModel
from hack.sim.state import State

_TOPOLOGY = "sys/devices/virtual/kfd/kfd/topology/nodes"
_AMD_ATTRIBUTES = ("product_name", "unique_id", "mem_info_vram_total", "mem_info_vram_used")
_NODE_MODE = 0o660  # as udev leaves it, for the groups video and render


def cards(state: State) -> dict[str, DrmModel]:
    """By address, in the order of the bus."""
    return {address: DRM_MODELS[key] for address, key in state.models().items() if key in DRM_MODELS}


def metax_cards(state: State) -> list[str]:
    return [address for address, model in cards(state).items() if model.driver == "metax"]


def boot(root: Path, state: State, extra_majors: dict[str, int]) -> None:
    """Loads the modules. The cards are bound afterwards."""
    majors = dict(extra_majors)
    for model in cards(state).values():
        sysfs.add_driver(root / "sys", model.driver)
        if model.module_version:
            files.write(root / "sys/module" / model.driver / "version", f"{model.module_version}\n")
    if any(model.driver == "amdgpu" for model in cards(state).values()):
        taken = {*majors.values(), *state.other_majors().values()}  # so that each boot has another
        majors["kfd"] = next(major for major in kernel.free_majors(range(448, 512)) if major not in taken)
        _add_kfd(root, majors["kfd"])
    files.write(state.directory / "majors", json.dumps(majors))


def _add_kfd(root: Path, major: int) -> None:
    device = root / "sys/devices/virtual/kfd/kfd"
    files.write(device / "dev", f"{major}:0\n")
    files.link(root / "sys/class/kfd/kfd", device)
    files.make_node(root / "dev/kfd", major, 0, _NODE_MODE)
    _write_properties(root / _TOPOLOGY / "0", cpu_cores_count=56, simd_count=0, drm_render_minor=0)


def _write_properties(folder: Path, **properties: int) -> None:
    files.write(folder / "properties", "".join(f"{key} {value}\n" for key, value in properties.items()))


def attach(root: Path, state: State, address: str, turn: int) -> None:
    """Minors follow NVIDIA's, and `turn` rotates them."""
    host, models = state.host(), cards(state)
    position = list(models).index(address)
    index = host.cards + (position + turn) % len(models)
    minors = {f"card{index + 1}": index + 1, f"renderD{128 + index}": 128 + index}
    path = sysfs.device(root / "sys", address)
    sysfs.add_drm_minors(root / "sys", path, host.drm_major, minors)
    kernel.create_drm_nodes(root, host, address, minors, _NODE_MODE)
    if models[address].driver == "virtio-pci":
        files.write(path / f"virtio{position}/device", "0x0010\n")
        files.make_directory(root / "sys/bus/virtio/drivers/virtio_gpu")
        files.link(path / f"virtio{position}/driver", root / "sys/bus/virtio/drivers/virtio_gpu")
    if models[address].driver == "amdgpu":
        _attach_amd(root, address, models[address], 128 + index)


def _attach_amd(root: Path, address: str, model: DrmModel, render_minor: int) -> None:
    path, memory = sysfs.device(root / "sys", address), model.memory_mib << 20
    unique_id = zlib.crc32(address.encode()) << 32 | model.device_id
    for name, value in zip(_AMD_ATTRIBUTES, (model.name, f"{unique_id:016x}", memory, 0), strict=True):
        files.write(path / name, f"{value}\n")
    node = root / _TOPOLOGY / str(max(int(each.name) for each in (root / _TOPOLOGY).iterdir()) + 1)
    _write_properties(node / "mem_banks/0", heap_type=1, size_in_bytes=memory)
    _write_properties(
        node,
        cpu_cores_count=0,
        simd_count=1216,
        simd_per_cu=4,
        gfx_target_version=90402,
        vendor_id=model.vendor_id,
        device_id=model.device_id,
        location_id=int(address.split(":")[1], 16) << 8,
        domain=0,
        drm_render_minor=render_minor,
        unique_id=unique_id,
    )


def detach(root: Path, address: str) -> None:
    path = sysfs.device(root / "sys", address)
    for node in path.glob("drm/renderD*"):
        for properties in list(root.glob(f"{_TOPOLOGY}/*/properties")):
            if f"drm_render_minor {node.name.removeprefix('renderD')}\n" in properties.read_text():
                files.remove(properties.parent)
    kernel.remove_drm_nodes(root, address, [node.name for node in path.glob("drm/*")])
    sysfs.remove_drm(root / "sys", address)
    files.remove(*path.glob("virtio*"), *(path / name for name in _AMD_ATTRIBUTES))
