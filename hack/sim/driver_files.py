"""The driver's user-space files, laid out as its installer does."""

import re
from pathlib import Path

from hack.sim import build, files
from hack.sim.errors import SimError

_LIBRARIES = {build.NVML: f"{build.NVML}.so.1", **build.STUBS}
_PROGRAMS = ("nvidia-smi", "nvidia-modprobe")
_FIRMWARE = "lib/firmware/nvidia"


def check_version(version: str) -> None:
    if not re.fullmatch(r"[0-9]{3,4}(\.[0-9]{1,4}){1,2}", version):
        raise SimError(f"{version!r} is not a driver version such as 580.65.06")


def install(root: Path, version: str) -> None:
    mark = build.VERSION_MARK.encode()
    directory = root / "usr/lib" / build.TRIPLET
    for name, soname in _LIBRARIES.items():
        library = directory / f"{name}.so.{version}"
        content = (build.artefacts() / name).read_bytes()
        files.write(library, content.replace(mark, version.encode().ljust(len(mark), b"\0")), 0o755)
        if soname:
            files.link(library.with_name(soname), library)
            if library.parent == directory:
                files.link(directory / f"{name}.so", directory / soname)
    for name in _PROGRAMS:
        files.write(root / "usr/bin" / name, (build.artefacts() / name).read_bytes(), 0o755)
    for name in ("gsp_ga10x.bin", "gsp_tu10x.bin"):
        files.write(root / _FIRMWARE / version / name, "simulated firmware\n")


def uninstall(root: Path) -> None:
    for name in _LIBRARIES:
        files.remove(*(root / "usr/lib" / build.TRIPLET).glob(f"{name}.so*"))
    files.remove(root / _FIRMWARE, *(root / "usr/bin" / name for name in _PROGRAMS))
