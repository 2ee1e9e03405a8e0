import os
import shutil

import pytest

from hack.guest import machine
from tests.guest import by_hand
from tests.guest.devices import DEVICES, DRIVERS


@pytest.fixture(scope="package")
def guest():
    if os.geteuid() != 0 and not shutil.which(machine.QEMU):
        pytest.skip("the guest needs QEMU, which hack/setup installs only as root")
    with machine.boot(DEVICES) as booted:
        yield booted


@pytest.fixture
def _card_on_its_own_drivers(guest):
    """Without the product's help, so that one failure does not spread."""
    for function, driver in DRIVERS.items():
        guest.call(by_hand.move, function, driver)
