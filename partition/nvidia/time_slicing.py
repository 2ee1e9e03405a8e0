"""The length of a card's time slices. NVML has no public call for it, so this runs nvidia-smi."""

import re
import subprocess

from partition.cards import TIME_SLICES, Card
from partition.errors import HardwareError
from partition.nvidia.driver_files import DriverFiles

_DEADLINE_S = 15


def read(files: DriverFiles, card: Card) -> str:
    """The table's layout is not documented. One that names no length is taken for the default."""
    words = re.findall(r"[A-Za-z]+", _run(files, card, "reading", "-l"))
    return next((word.title() for word in reversed(words) if word.title() in TIME_SLICES), TIME_SLICES[0])


def write(files: DriverFiles, card: Card, length: str) -> None:
    _run(files, card, "setting", "--set-timeslice", str(TIME_SLICES.index(length)))


def _run(files: DriverFiles, card: Card, action: str, *arguments: str) -> str:
    failure = f"{action} the time slice of card {card.address} failed"
    program = files.program("nvidia-smi")
    if program is None:
        raise HardwareError(f"{failure}: the driver has no nvidia-smi")
    try:
        done = subprocess.run(
            [files.root / program.lstrip("/"), "compute-policy", "-i", card.uuid, *arguments],
            env={"LD_PRELOAD": str(files.nvml())},  # the loader's path does not hold the host's driver
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_DEADLINE_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HardwareError(f"{failure}: {error}") from None
    if done.returncode:
        raise HardwareError(f"{failure}: {' '.join(done.stdout.split())[:200]}")
    return done.stdout
