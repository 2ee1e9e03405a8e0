"""What the groups of a simulator's controls share."""

from contextlib import AbstractContextManager
from pathlib import Path

from hack.sim import bus
from hack.sim.errors import SimError
from hack.sim.state import Card, State


class Controls:
    def __init__(self, root: Path) -> None:
        self.root = Path(root).resolve()
        self._state = State(self.root)
        self._state.host()  # fails clearly where there is no simulator
        self.addresses: list[str] = list(self._state.models())
        self._slots = self._state.slots()

    def _slot(self, pci: str) -> int:
        if pci.lower() not in self.addresses:
            raise SimError(f"no card at {pci}; the cards are {', '.join(self.addresses) or 'none'}")
        if pci.lower() not in self._slots:
            raise SimError(f"the card at {pci} is not NVIDIA's, and only those have this control")
        return self._slots[pci.lower()]

    def _change(self, pci: str) -> AbstractContextManager[Card]:
        return self._state.change_card(self._slot(pci))

    def _bus(self) -> AbstractContextManager[bus.Bus]:
        return bus.locked(self.root)
