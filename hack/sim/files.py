"""Writing the simulated host's files: whole or not at all, and readable by a container's non-root user."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path


def make_directory(path: Path) -> None:
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(exist_ok=True)
        path.chmod(0o755)


def write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    make_directory(path.parent)
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(content.encode() if isinstance(content, str) else content)
    draft.chmod(mode)
    draft.replace(path)


def link(path: Path, target: Path) -> None:
    """Relative, so that it holds under whatever prefix the root is mounted."""
    make_directory(path.parent)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def make_node(path: Path, major: int, minor: int, mode: int = 0o666) -> None:
    """Does nothing without the right to make device nodes."""
    make_directory(path.parent)
    path.unlink(missing_ok=True)
    with suppress(PermissionError):
        os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
        path.chmod(mode)


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
