"""Writes that a crash cannot leave half done."""

import contextlib
import os
from pathlib import Path

TEMPORARY = ".tmp"  # container runtimes read only .json and .yaml


def write_atomically(path: Path, data: bytes, mode: int, durable: bool) -> None:
    """Renames within the folder: CDI caches take no notice of a file moved in from elsewhere."""
    temporary = path.with_name(path.name + TEMPORARY)
    try:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    if durable:
        sync_folder(path.parent)


def has_content(path: Path, data: bytes) -> bool:
    try:
        return path.read_bytes() == data
    except OSError:
        return False


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
