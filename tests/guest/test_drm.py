import os

import pytest

from tests.guest import by_hand, product
from tests.guest.devices import VIRTIO

pytestmark = pytest.mark.guest


def test_a_real_virtio_gpu_is_found_and_its_node_opens_for_any_user(guest):
    assert guest.call(product.cards_with_nodes) == []  # virtio-pci has it, but there is no render node yet
    guest.call(by_hand.load, "virtio_gpu")

    ((card, (node,)),) = guest.call(product.cards_with_nodes)
    assert (card.address, card.vendor, card.virtual, card.bare_metal) == (VIRTIO, "virtio", True, False)
    assert card.driver_version == guest.call(os.uname).release
    on_host = guest.call(os.stat, node.path)
    assert "renderD" in node.path
    assert on_host.st_rdev == os.makedev(node.major, node.minor)
    assert guest.call(by_hand.drm_driver_as_nobody, node.major, node.minor, node.mode) == "virtio_gpu"
    with pytest.raises(PermissionError):
        guest.call(by_hand.drm_driver_as_nobody, node.major, node.minor, on_host.st_mode & 0o777)
