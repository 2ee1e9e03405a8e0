"""The length of a card's time slices."""

import re

from partition.cards import TIME_SLICES, Card
from partition.nvidia import smi
from partition.nvidia.driver_files import DriverFiles


def read(files: DriverFiles, card: Card) -> str:
    """The table's layout is not documented. One that names no length is taken for the default."""
    words = re.findall(r"[A-Za-z]+", _run(files, card, "reading", "-l"))
    return next((word.title() for word in reversed(words) if word.title() in TIME_SLICES), TIME_SLICES[0])


def write(files: DriverFiles, card: Card, length: str) -> None:
    _run(files, card, "setting", "--set-timeslice", str(TIME_SLICES.index(length)))


def _run(files: DriverFiles, card: Card, action: str, *arguments: str) -> str:
    failure = f"{action} the time slice of card {card.address} failed"
    return smi.run(files, failure, "compute-policy", "-i", card.uuid, *arguments)
