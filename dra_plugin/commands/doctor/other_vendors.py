"""Checks that a container could be given each card that NVIDIA's Linux driver does not serve."""

from collections.abc import Sequence

from dra_plugin.commands.doctor.check import Check, Result
from dra_plugin.commands.report import counted
from dra_plugin.model.status import CardStatus, Phase
from partition.discovery import Bus
from partition.errors import HardwareError
from partition.host import Host
from partition.vendors import all_vendors


def other_drivers(host: Host, statuses: Sequence[CardStatus]) -> Check:
    cards = {s.address: s.card for s in statuses if s.card and s.phase in (Phase.AVAILABLE, Phase.IN_USE)}
    if not cards:
        return Check(Result.UNUSED, "no card of another driver is in service")
    vendors = all_vendors(host)
    found = {device.address: vendor for device, vendor in Bus(host).cards(vendors)}
    problems = [f"{address}: its driver does not show it now" for address in cards if address not in found]
    for address, vendor in found.items():
        if card := cards.get(address):
            try:
                vendor.driver_edits()
                vendor.device_edits(card, card.whole)
            except HardwareError as error:
                problems.append(f"{card.address}: {error}")
    for vendor in vendors:
        vendor.close()
    if problems:
        message = f"{len(problems)} of {len(cards)} cannot be given to a container"
        return Check(Result.FAULT, message, "Install the whole of the vendor's driver.", tuple(problems))
    return Check(Result.OK, f"a container can be given what it needs for {counted(len(cards), 'card')}")
