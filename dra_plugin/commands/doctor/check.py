"""The outcome of one check."""

from dataclasses import dataclass
from enum import StrEnum


class Result(StrEnum):
    OK = "ok"
    WARNING = "warning"  # the plugin works, with less than it could have
    FAULT = "fault"
    UNKNOWN = "unknown"  # the check could not be made
    UNUSED = "unused"  # nothing on this node depends on it


@dataclass(frozen=True)
class Check:
    result: Result
    message: str
    remedy: str = ""
    details: tuple[str, ...] = ()


NO_CARD = Check(Result.UNUSED, "this node has no card for NVIDIA's Linux driver")
