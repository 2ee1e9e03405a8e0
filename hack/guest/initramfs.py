"""The guest's first file system: just enough to mount this machine's root and start the agent in it."""

import lzma
import shlex
import stat
import subprocess
import sys
from pathlib import Path

from hack.cluster import layout
from hack.guest.kernel import Kernel

_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay")


def build(kernel: Kernel) -> bytes:
    settings = {"checkout": layout.CHECKOUT, "python": sys.executable, "modules": kernel.modules}
    files = {
        "init": Path(__file__).with_name("init.sh").read_bytes(),
        "busybox": kernel.busybox.read_bytes(),
        "settings": "".join(f"{key}={shlex.quote(str(value))}\n" for key, value in settings.items()).encode(),
    }
    for order, module in enumerate(kernel.files_to_load(*_MODULES)):
        files[f"{order:02}-{module.name.partition('.')[0]}.ko"] = _uncompressed(module)
    files["TRAILER!!!"] = b""
    return b"".join(_cpio_entry(name, content) for name, content in files.items())


def _uncompressed(module: Path) -> bytes:
    """Which formats busybox can load depends on its build."""
    if module.suffix == ".zst":
        return subprocess.check_output(["zstd", "--decompress", "--stdout", module])
    return lzma.decompress(module.read_bytes()) if module.suffix == ".xz" else module.read_bytes()


def _cpio_entry(name: str, content: bytes) -> bytes:
    """An executable file of root's, in the "newc" format."""
    fields = (0, stat.S_IFREG | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
    header = f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode()
    return b"".join(part + bytes(-len(part) % 4) for part in (header, content))
