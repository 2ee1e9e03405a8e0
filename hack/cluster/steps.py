"""What every step of the lab is made of: run a tool, wait for a condition, make a thing once."""

import hashlib
import shutil
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from hack.cluster import unexpected_exits
from hack.cluster.errors import LabError, log_tail, tail

T = TypeVar("T")


def say(message: str) -> None:
    print(f"lab: {message}", file=sys.stderr, flush=True)


def run(
    *command: str | Path, env: Mapping[str, str] | None = None, cwd: Path | None = None, stdin: str = ""
) -> str:
    """Returns the command's output; shows it only if the command fails."""
    try:
        done = subprocess.run(
            command, env=env, cwd=cwd, input=stdin, capture_output=True, errors="replace", check=False
        )
    except FileNotFoundError:
        raise LabError(f"{command[0]} is missing; hack/setup installs what the lab needs") from None
    if done.returncode:
        shown = textwrap.shorten(" ".join(map(str, command)), 400)
        raise LabError(f"`{shown}` failed:\n{tail(done.stdout + done.stderr)}")
    return done.stdout


def check_components() -> None:
    for name, status in unexpected_exits().items():
        raise LabError(f"{name} has exited with status {status}. {log_tail(name)}")


def wait_for(
    what: str, probe: Callable[[], T | None], explain: Callable[[], str] = str, timeout: float = 120
) -> T:
    """Polls until the probe returns something true. Gives up at once if a component has died."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while not (result := probe()):
        check_components()
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout:.0f} s for {what}. {explain()}".rstrip())
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
    return result


def digest(*inputs: str | Path) -> str:
    """A short name for these strings and file contents."""
    total = hashlib.sha256()
    for item in inputs:
        total.update(hashlib.sha256(item.read_bytes() if isinstance(item, Path) else item.encode()).digest())
    return total.hexdigest()[:12]


def is_made(directory: Path, key: str) -> bool:
    stamp = directory / ".made-from"
    return stamp.exists() and stamp.read_text() == key


def make_once(directory: Path, key: str, make: Callable[[Path], None]) -> None:
    """Fills the directory unless it was completed from the same key. Older contents go, so none pile up."""
    if is_made(directory, key):
        return
    (directory / ".made-from").unlink(missing_ok=True)
    remove(directory)
    directory.mkdir(parents=True)
    make(directory)
    (directory / ".made-from").write_text(key)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
