"""Finds the user-space files of the loaded driver, and how a container gets them.

A file has three paths: inside the driver root (also its path in the container), on the host, and as
this process sees it.
"""

import fnmatch
import os
import platform
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from partition.elf import soname
from partition.errors import NoDriver
from partition.evidence import Evidence
from partition.host import Host, names_in, read_text, resolve_within
from partition.vendor import Edits, Mount

_TRIPLET = f"{platform.machine()}-linux-gnu"
_LIBRARY_FOLDERS = [
    f"{prefix}/{folder}"
    for prefix in ("/usr", "")
    for folder in ("lib64", f"lib/{_TRIPLET}", f"lib/{_TRIPLET}/nvidia/current", "lib")
]
# What the loader searches with no cache, in Debian's and in Red Hat's images.
LOADER_FOLDERS = (f"/usr/lib/{_TRIPLET}", "/usr/lib64")
# Names that programs open though they are no SONAME.
_ALIASES = {
    "libcuda.so.1": "libcuda.so",
    "libnvidia-opticalflow.so.1": "libnvidia-opticalflow.so",
    "libGLX_nvidia.so.0": "libGLX_indirect.so.0",
}
_PROGRAM_FOLDERS = ("/opt/bin", "/usr/bin", "/usr/sbin", "/bin", "/sbin")
_PROGRAMS = (
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
)
_DATA_FILES = (
    "glvnd/egl_vendor.d/10_nvidia.json",
    "vulkan/icd.d/nvidia_icd.json",
    "vulkan/implicit_layer.d/nvidia_layers.json",
    "nvidia/nvoptix.bin",
    "OpenCL/vendors/nvidia.icd",
)
_SOCKETS = ("nvidia-persistenced/socket", "nvidia-fabricmanager/socket")


@dataclass(frozen=True)
class _Library:
    path: str
    names: tuple[str, ...]  # the other names by which programs open it


def module_version(host: Host) -> str:
    if version := read_text(f"{host.sys}/module/nvidia/version"):
        return version
    raise NoDriver("the nvidia kernel module is not loaded")


class DriverFiles:
    """One look at the driver root. Make a new one for each use: the root changes under a running plugin."""

    def __init__(self, host: Host, evidence: Evidence | None = None) -> None:
        self._note = evidence.note if evidence else lambda _: None
        self.version = module_version(host)
        self.root = host.local(host.driver_root, self._note)
        self._host_root = host.driver_root

    def nvml(self) -> Path:
        """The library that matches the kernel module; any other would refuse to start."""
        name = f"libnvidia-ml.so.{self.version}"
        found = self._first(f"{folder}/{name}" for folder in _LIBRARY_FOLDERS)
        if not found:
            raise NoDriver(self._missing(name))
        return self._local(found)

    def program(self, name: str) -> str | None:
        return self._first(f"{folder}/{name}" for folder in _PROGRAM_FOLDERS)

    def persistenced_socket(self) -> Path | None:
        found = self._first(f"{folder}/nvidia-persistenced/socket" for folder in ("/run", "/var/run"))
        return self._local(found) if found else None

    def edits(self, hook: str | None) -> Edits:
        libraries = list(self._libraries())
        for required in (f"libcuda.so.{self.version}", f"libnvidia-ml.so.{self.version}"):
            if not any(os.path.basename(library.path) == required for library in libraries):
                raise NoDriver(self._missing(required))
        mounts = list(self._other_mounts())
        if hook is None:
            # Nothing can make links or a loader cache, so each name is a mount where the loader looks.
            mounts += (
                self._mount(library.path, f"{folder}/{name}")
                for library in libraries
                for name in (os.path.basename(library.path), *library.names)
                for folder in LOADER_FOLDERS
            )
            return Edits(mounts=tuple(mounts))
        mounts += (self._mount(library.path, library.path) for library in libraries)
        links = [
            f"{os.path.basename(library.path)}::{os.path.dirname(library.path)}/{name}"
            for library in libraries
            for name in library.names
        ]
        folders = sorted({os.path.dirname(library.path) for library in libraries})
        hooks = (
            link_hook(hook, links),
            (hook, "enable-cuda-compat", f"--host-driver-version={self.version}"),
            (hook, "update-ldcache", *(word for folder in folders for word in ("--folder", folder))),
            (hook, "disable-device-node-modification"),
        )
        return Edits(mounts=tuple(mounts), hooks=hooks)

    def _libraries(self) -> Iterator[_Library]:
        folders = (f"{folder}{below}" for folder in _LIBRARY_FOLDERS for below in ("", "/vdpau"))
        seen: set[str] = set()
        for folder in dict.fromkeys(map(self._resolve, folders)):
            for name in self._list(folder):
                if not (name.endswith(f".so.{self.version}") or name.startswith("libnvidia-nvvm70.so.")):
                    continue
                path = self._resolve(f"{folder}/{name}")
                self._note(str(self._local(path)))  # an installer may still be writing it
                file_name = os.path.basename(path)
                if file_name not in seen and (wanted_as := soname(self._local(path))):
                    seen.add(file_name)
                    names = (wanted_as, _ALIASES.get(wanted_as))
                    yield _Library(path, tuple(n for n in names if n and n != file_name))

    def _other_mounts(self) -> Iterator[Mount]:
        for name in _PROGRAMS:
            if path := self.program(name):
                yield self._mount(path, f"/usr/bin/{name}")
        for path in (f"{folder}/{name}" for name in _DATA_FILES for folder in ("/etc", "/usr/share")):
            if found := self._first([path]):
                yield self._mount(found, path)
        firmware = f"/lib/firmware/nvidia/{self.version}"
        for name in fnmatch.filter(self._list(self._resolve(firmware)), "gsp*.bin"):
            if found := self._first([f"{firmware}/{name}"]):
                yield self._mount(found, f"{firmware}/{name}")
        for name in _SOCKETS:
            if found := self._first([f"/run/{name}", f"/var/run/{name}"]):
                # NVML looks under /var/run, which is no link to /run in every image.
                yield self._mount(found, f"/var/run/{name}", writable=True)

    def _first(self, paths: Iterable[str]) -> str | None:
        return next((path for path in map(self._resolve, paths) if os.path.exists(self._local(path))), None)

    def _resolve(self, path: str) -> str:
        return resolve_within(self.root, path, self._note)

    def _list(self, folder: str) -> list[str]:
        self._note(str(self._local(folder)))
        return names_in(self._local(folder))

    def _local(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def _mount(self, path: str, container_path: str, writable: bool = False) -> Mount:
        return Mount(self._host_root.rstrip("/") + path, container_path, writable)

    def _missing(self, name: str) -> str:
        return (
            f"{name} is not under the driver root {self._host_root}: "
            "the driver is still being installed, or --driver-root is wrong"
        )


def link_hook(hook: str, links: Iterable[str]) -> tuple[str, ...]:
    """The hook call that makes each `target::link` inside the container."""
    return (hook, "create-symlinks", *(word for link in links for word in ("--link", link)))
