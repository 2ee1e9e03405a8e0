"""Runs in the guest: calls the product."""

import multiprocessing
import os
import signal
import sys
import threading

from partition.discovery import Bus
from partition.host import Host
from partition.vendors import all_vendors
from partition.vfio.passthrough import Passthrough
from tests.guest import by_hand

_scans = []


def passthrough(method, *arguments, allow_vm=True):
    """A new object each time, as after a restart of the plugin."""
    # Longer than the default, which a starved emulator could pass.
    return getattr(Passthrough(Host(), allow_vm=allow_vm, deadline_s=60), method)(*arguments)


def check_without_waiver(address):
    passthrough("check", address, allow_vm=False)


def killed_once_driverless(function, method, *arguments):
    """Calls the method in a process that gets SIGKILL when `function` has no driver. Returns its status."""

    def look(_frame, event, _argument):
        if event == "call" and not os.path.islink(f"{by_hand.PCI}/devices/{function}/driver"):
            os.kill(os.getpid(), signal.SIGKILL)

    def doomed():
        # Polling from outside could miss the moment. This looks before every call in every thread.
        threading.setprofile(look)
        sys.setprofile(look)
        passthrough(method, *arguments)

    process = multiprocessing.get_context("fork").Process(target=doomed)
    process.start()
    process.join()
    return process.exitcode


def cards_with_nodes():
    """Each card that an adapter takes, with the nodes that a container would get."""
    found = []
    for device, vendor in Bus(Host()).cards(all_vendors(Host())):
        card, _ = vendor.examine(device)
        found.append((card, vendor.device_edits(card, card.whole).nodes))
    return found


def start_watching():
    """Returns a first scan. The callback scans again, as the plugin's does."""
    bus = Bus(Host())
    first = bus.scan()
    bus.watch(lambda: _scans.append(bus.scan()))
    return first


def listeners_added_by_watch():
    before = by_hand.event_listeners()
    Bus(Host()).watch(lambda: None)
    return by_hand.event_listeners() - before


def scan_at_last_callback():
    return _scans[-1] if _scans else None
