"""The conflict rules for H100s, written a second time from device names alone, to check the product's."""

import itertools
import re
from dataclasses import dataclass

PROFILES = {None: (8, 81559), "1g10gb": (1, 9984), "3g40gb": (4, 40448), "4g40gb": (4, 40448)}


@dataclass(frozen=True)
class Held:
    device: str
    namespace: str
    percent: int = 100
    memory_mib: int = 0
    setting: object = None  # what shares of one offer must agree on

    @property
    def is_share(self):
        return self.device.endswith(("-mps", "-ts"))

    @property
    def shape(self):
        """Its card's memory units, and the memory of its placement."""
        card, profile, start = re.match(r"(gpu-\w+-\w+-\w+-\d)(?:-mig-(\w+)-(\d))?", self.device).groups()
        size, memory = PROFILES[profile]
        return {(card, int(start or 0) + unit) for unit in range(size)}, memory


def conflicts_among(holdings):
    found = []
    for one, other in itertools.combinations(holdings, 2):
        if one.device == other.device and one.is_share:
            if (one.namespace, one.setting) != (other.namespace, other.setting):
                found.append((one, other))
        elif one.shape[0] & other.shape[0]:
            found.append((one, other))
    for device in {held.device for held in holdings if held.is_share}:
        shares = [held for held in holdings if held.device == device]
        memory = shares[0].shape[1]
        reserved = sum(held.memory_mib or memory * held.percent // 100 for held in shares)
        if sum(held.percent for held in shares) > 100 or reserved > memory:
            found.append(tuple(shares))
    return found
