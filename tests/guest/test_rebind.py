import signal
from contextlib import contextmanager

import pytest

from partition.errors import Busy, Unfit
from tests.guest import by_hand, product
from tests.guest.devices import AUDIO, CARD, CROWDED, DRIVERS, NEIGHBOUR
from tests.guest.product import passthrough
from tests.support.waiting import eventually

pytestmark = [pytest.mark.guest, pytest.mark.usefixtures("_card_on_its_own_drivers")]

ON_VFIO = {CARD: "vfio-pci", AUDIO: "vfio-pci"}


def drivers(guest):
    return guest.call(by_hand.drivers, [CARD, AUDIO])


def overrides(guest):
    return guest.call(by_hand.overrides, [CARD, AUDIO])


def group_path(guest):
    return f"/dev/vfio/{guest.call(by_hand.group, CARD)}"


def is_viable(guest):
    return guest.call(by_hand.is_viable, guest.call(by_hand.nodes_in, "vfio/*")[group_path(guest)])


def move_to_vfio(guest):
    for function, driver in ON_VFIO.items():
        guest.call(by_hand.move, function, driver)


@contextmanager
def held(guest, address, keep):
    holder = guest.call(by_hand.hold, address, keep)
    try:
        yield holder
    finally:
        guest.call(by_hand.end, holder)


def kill_once_driverless(guest, function, *call):
    before = guest.call(by_hand.programs)
    assert guest.call(product.killed_once_driverless, function, *call) == -signal.SIGKILL
    # Its worker must end too, or it could still change the card.
    eventually(lambda: guest.call(by_hand.programs) <= before, pause=0.1)


def test_a_virtual_machine_needs_the_waiver_and_check_loads_the_module(guest):
    guest.call(by_hand.unload, "vfio_pci")

    with pytest.raises(Unfit, match="virtual machine"):
        guest.call(product.check_without_waiver, CARD)
    assert not guest.call(by_hand.is_loaded, "vfio_pci")

    guest.call(passthrough, "check", CARD)
    assert guest.call(by_hand.is_loaded, "vfio_pci")
    assert drivers(guest) == DRIVERS


def test_a_foreign_device_in_the_group_is_refused(guest):
    assert guest.call(by_hand.group, CROWDED) == guest.call(by_hand.group, NEIGHBOUR)
    # The bridge is in the group too, and must not be named.
    with pytest.raises(Unfit, match=rf"IOMMU group \d+ with {NEIGHBOUR}, which"):
        guest.call(passthrough, "check", CROWDED)


def test_bind_gives_a_viable_group_and_restore_undoes_it(guest):
    earlier = guest.call(passthrough, "drivers", CARD)
    assert earlier == DRIVERS

    guest.call(passthrough, "bind", CARD)
    assert drivers(guest) == overrides(guest) == ON_VFIO
    nodes = {node.path: (node.major, node.minor) for node in guest.call(passthrough, "edits", CARD).nodes}
    real = guest.call(by_hand.nodes_in, "vfio/*", "vfio/devices/*")
    if any("/devices/" in path for path in real):
        real |= guest.call(by_hand.nodes_in, "iommu")
    assert nodes == real
    assert guest.call(by_hand.is_viable, nodes[group_path(guest)])

    guest.call(passthrough, "restore", earlier)
    assert drivers(guest) == DRIVERS
    assert overrides(guest) == {}


def test_the_group_is_not_viable_until_bind_has_moved_the_audio_too(guest):
    guest.call(by_hand.move, CARD, "vfio-pci")
    assert not is_viable(guest)

    guest.call(passthrough, "bind", CARD)
    assert is_viable(guest)


@pytest.mark.parametrize("keep", ["everything", "descriptor", "mapping"])
def test_restore_refuses_while_a_process_holds_the_device(guest, keep):
    move_to_vfio(guest)
    with held(guest, CARD, keep) as holder, pytest.raises(Busy) as refusal:
        guest.call(passthrough, "restore", DRIVERS)
    assert refusal.value.pids == (holder,)
    assert drivers(guest) == ON_VFIO


def test_the_holder_of_another_card_does_not_stop_restore(guest):
    move_to_vfio(guest)
    guest.call(by_hand.move, CROWDED, "vfio-pci")
    try:
        with held(guest, CROWDED, "descriptor"):
            guest.call(passthrough, "restore", DRIVERS)
    finally:
        guest.call(by_hand.move, CROWDED, None)
    assert drivers(guest) == DRIVERS


def test_bind_finishes_a_killed_bind(guest):
    kill_once_driverless(guest, CARD, "bind", CARD)
    assert drivers(guest) == {CARD: None, AUDIO: DRIVERS[AUDIO]}

    guest.call(passthrough, "bind", CARD)
    assert drivers(guest) == ON_VFIO
    assert is_viable(guest)


def test_restore_undoes_a_killed_bind(guest):
    kill_once_driverless(guest, AUDIO, "bind", CARD)
    assert drivers(guest) == {CARD: None, AUDIO: None}
    assert overrides(guest) == ON_VFIO

    guest.call(passthrough, "restore", DRIVERS)
    assert drivers(guest) == DRIVERS
    assert overrides(guest) == {}
