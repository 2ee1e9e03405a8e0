import pytest

from tests.guest import by_hand, product
from tests.guest.devices import PLUGGED
from tests.support.waiting import eventually

pytestmark = pytest.mark.guest

BOCHS_DISPLAY = (0x1234, 0x1111)


def test_kernel_events_report_a_card_that_comes_changes_driver_and_goes(guest):
    def scanned():
        """Nothing polls in the guest: only a callback makes a new scan."""
        scan = guest.call(product.scan_at_last_callback)
        return scan and [
            (card.vendor_id, card.device_id, card.driver) for card in scan if card.address == PLUGGED
        ]

    def expect(*cards):
        # First, so that a failure tells a fault of QEMU's from a missed event.
        eventually(lambda: guest.call(by_hand.is_present, PLUGGED) == bool(cards), pause=0.05)
        eventually(lambda: scanned() == list(cards), pause=0.05, explain=scanned)

    assert PLUGGED not in [card.address for card in guest.call(product.start_watching)]

    guest.qmp("device_add", driver="bochs-display", id="plugged", bus="spare", romfile="", vgamem=4 << 20)
    expect((*BOCHS_DISPLAY, None))

    guest.call(by_hand.move, PLUGGED, "pci-stub")
    expect((*BOCHS_DISPLAY, "pci-stub"))

    guest.call(by_hand.move, PLUGGED, None)
    expect((*BOCHS_DISPLAY, None))

    guest.qmp("device_del", id="plugged")
    expect()


def test_watch_listens_by_the_time_it_returns(guest):
    assert [guest.call(product.listeners_added_by_watch) for _ in range(5)] == [1] * 5
