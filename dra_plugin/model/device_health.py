"""One line of what the kubelet is told about health."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceHealth:
    pool: str
    device: str
    healthy: bool | None  # None until the card has been read
    message: str = ""
