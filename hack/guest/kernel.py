"""Fetches the distribution's kernel into the cache. Nothing is installed on the machine."""

import contextlib
import fcntl
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from hack.cluster import layout
from hack.cluster.errors import LabError
from hack.cluster.steps import digest, make_once, remove, run

HOME = layout.CACHE / "guest"

_METAPACKAGES = ("linux-image-amd64", "linux-image-generic")  # Debian's, Ubuntu's
# Only the parts of one version: the other dependencies are firmware and boot tools.
_PART = re.compile(r"Depends: (linux-(?:image|modules|modules-extra)-\d\S+)")


@dataclass(frozen=True)
class Kernel:
    root: Path
    version: str

    @property
    def image(self) -> Path:
        return self.root / f"boot/vmlinuz-{self.version}"

    @property
    def modules(self) -> Path:
        """What the guest sees as /lib/modules."""
        return self.root / "lib/modules"

    @property
    def busybox(self) -> Path:
        return self.root / "usr/bin/busybox"

    def files_to_load(self, *names: str) -> list[Path]:
        """These modules and those that they need, in order. Built-in ones have no file."""
        listing = run(
            *(system_program("modprobe"), "--config=/dev/null", f"--dirname={self.root}"),
            *(f"--set-version={self.version}", "--show-depends", "--all", *names),
        )
        return [Path(name) for name in dict.fromkeys(re.findall(r"(?m)^insmod (.+?) *$", listing))]


def system_program(name: str) -> str:
    """A user's PATH often lacks sbin."""
    return shutil.which(name, path=layout.SYSTEM_PATH) or name


def fetch() -> Kernel:
    """Quick and offline when the cache is complete."""
    HOME.mkdir(parents=True, exist_ok=True)
    root = HOME / "kernel"
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        make_once(root, digest(Path(__file__), Path("/etc/os-release")), _unpack)
    return Kernel(root, _version(root))


def _version(root: Path) -> str:
    (version,) = os.listdir(root / "lib/modules")
    return version


def _unpack(root: Path) -> None:
    print("guest: fetching a kernel with apt", file=sys.stderr, flush=True)
    downloads = root / "downloads"
    for archive in _download(downloads):
        run("dpkg-deb", "--extract", archive, root)
    remove(downloads)
    # Releases differ in whether their packages use /lib or /usr/lib, and so do their module tools.
    for name in ("bin", "lib"):
        if (root / name).exists():
            (root / "usr" / name).mkdir(parents=True, exist_ok=True)
            for entry in (root / name).iterdir():
                entry.rename(root / "usr" / name / entry.name)
            (root / name).rmdir()
        (root / name).symlink_to(f"usr/{name}")
    run(system_program("depmod"), "--basedir", root, _version(root))


def _download(folder: Path) -> list[Path]:
    """With package lists of its own: the machine's may name a kernel that has left the archive."""
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "apt.conf").write_text(
        f'Dir::State::Lists "{folder}/lists"; Dir::Cache "{folder}"; Dir::State::status "/dev/null";\n'
        'Dir::Cache::pkgcache "pkgcache.bin"; APT::Sandbox::User "root"; Acquire::Languages "none";\n'
        "#clear APT::Update;\n"
    )

    def apt(tool: str, *arguments: str) -> str:
        return run(tool, "-c", folder / "apt.conf", *arguments, cwd=folder, env={**os.environ, "LC_ALL": "C"})

    # One unreachable third-party source fails the update but not the download.
    with contextlib.suppress(LabError):
        apt("apt-get", "update")
    parts: list[str] = []
    asked = list(_METAPACKAGES)
    while asked:
        found = _PART.findall(apt("apt-cache", "depends", "--important", *asked))
        asked = sorted(set(found) - set(parts))
        parts += asked
    if not parts:
        raise LabError(f"apt offers neither {' nor '.join(_METAPACKAGES)}; does `apt-get update` work?")
    apt("apt-get", "download", "busybox-static", *parts)
    return sorted(folder.glob("*.deb"))
