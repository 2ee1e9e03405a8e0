"""`gpu-dra list`: the node's cards, their layout and their holders."""

import argparse
import os
from collections.abc import Iterator

from dra_plugin.commands.reading import Reading, read_node, state_dir_of
from dra_plugin.commands.report import Exit, Report
from dra_plugin.host_options import host_of
from dra_plugin.model.claims import Json
from dra_plugin.model.names import device_name, placement_named
from dra_plugin.model.status import CardStatus, Tenancy
from partition.cards import Card, Instance, Placement
from partition.host import read_text

_WIDTH = 88  # a profile such as 1g.10gb+me fits an eighth


def run(options: argparse.Namespace) -> Report:
    host = host_of(options)
    reading = read_node(host, state_dir_of(options), options.node_name or os.uname().nodename)
    data = _node(reading, read_text(host.sys / "module/nvidia/version"))
    return Report(Exit.UNKNOWN if reading.gaps else Exit.OK, data, list(_lines(data)))


def _node(reading: Reading, driver_version: str | None) -> Json:
    status = reading.status
    return {
        "node": status.node,
        "source": "plugin" if reading.from_plugin else "direct",
        "pluginVersion": status.plugin_version or None,
        "platform": status.platform,
        "bareMetal": status.bare_metal,
        "drivers": [{"vendor": "nvidia", "version": driver_version}] if driver_version else [],
        "cards": [_card(card) for card in status.cards],
        "unread": list(reading.gaps),
    }


def _card(status: CardStatus) -> Json:
    card = status.card
    instances = sorted(card.instances, key=lambda i: i.placement.start) if card else []
    return {
        "address": status.address,
        "vendor": status.vendor,
        "productName": card and card.product_name,
        "uuid": (card and card.uuid) or None,
        "memoryMiB": card and card.whole.memory_mib,
        "kernelDriver": status.pci and status.pci.driver,
        "phase": status.phase,
        "message": status.message,
        "partitioned": bool(card and card.partitioned),
        "units": _units(card.whole) if card else 0,
        "partitions": [_partition(card, instance) for instance in instances if card],
        "holders": [_holder(card, tenancy) for tenancy in status.tenancies],
        "otherProcesses": [{"pid": process.pid, "name": process.name} for process in status.foreign],
    }


def _partition(card: Card, instance: Instance) -> Json:
    placement = instance.placement
    return {
        "device": device_name(card, placement),
        "profile": placement.profile,
        "start": placement.start,
        "units": _units(placement),
        "memoryMiB": placement.memory_mib,
        "pids": list(instance.pids),
    }


def _holder(card: Card | None, tenancy: Tenancy) -> Json:
    holding, usage = tenancy.holding, tenancy.holding.usage
    placement = card and placement_named(card, holding.device)
    return {
        "namespace": tenancy.namespace,
        "claim": tenancy.claim,
        "uid": tenancy.uid,
        "pods": list(tenancy.pods),
        "device": holding.device,
        "partition": holding.placement_name if holding.is_partition else None,
        "kind": "admin" if holding.admin else holding.kind,
        "sharePercent": usage.percent if usage and holding.offered_strategy else None,
        "memoryMiB": None
        if holding.admin
        else usage.memory_mib
        if usage
        else placement and placement.memory_mib,
        "leaving": tenancy.leaving,
    }


def _units(placement: Placement) -> int:
    return sum(name.startswith("unit-") for name in placement.uses) or 1


def _lines(node: Json) -> Iterator[str]:
    drivers = ", ".join(f"{driver['vendor']} {driver['version']}" for driver in node["drivers"])
    machine = "bare metal" if node["bareMetal"] else "virtual machine"
    no_plugin = "does not answer, so the cards and its records were read directly"
    yield f"Node:     {node['node']} ({node['platform']}, {machine})"
    yield f"Drivers:  {drivers or 'none'}"
    yield f"Plugin:   {node['pluginVersion'] or no_plugin}"
    yield from (f"Unknown:  {gap}" for gap in node["unread"])
    if not node["cards"]:
        yield "Cards:    none"
    for card in node["cards"]:
        yield ""
        yield from _card_lines(card)


def _card_lines(card: Json) -> Iterator[str]:
    memory = f"{card['memoryMiB']}Mi" if card["memoryMiB"] else ""
    words = (card["address"], card["productName"], memory, card["phase"], card["partitioned"] and "MIG on")
    yield "  ".join(word for word in words if word)
    if card["message"]:
        yield f"  {card['message']}"
    if card["units"]:
        yield from (f"  {line}" for line in _drawing(card))
    places = {p["device"]: f"{p['profile']} at {p['start']}" for p in card["partitions"]}
    rows = []
    for partition in card["partitions"]:
        holders = [_holding(h) for h in card["holders"] if h["partition"] == partition["device"]]
        unclaimed = "no claim, but in use" if partition["pids"] else "no claim, idle"
        rows += [(places[partition["device"]], text) for text in holders or [unclaimed]]
    rows += [
        (h["partition"] or "whole card", _holding(h)) for h in card["holders"] if h["partition"] not in places
    ]
    rows += [
        ("other process", f"{process['name']} (pid {process['pid']})") for process in card["otherProcesses"]
    ]
    width = max((len(place) for place, _ in rows), default=0)
    yield from (f"  {place:{width}}  {text}" for place, text in rows)


def _drawing(card: Json) -> list[str]:
    if not card["partitioned"]:
        return [f"|{'whole card':{_WIDTH - 1}}|"]
    step = _WIDTH // card["units"]
    starts = {partition["start"]: partition for partition in card["partitions"]}
    bar, unit = "", 0
    while unit < card["units"]:
        size = starts[unit]["units"] if unit in starts else 1
        room = size * step - 1
        bar += "|" + (starts[unit]["profile"][:room].ljust(room) if unit in starts else "." * room)
        unit += size
    return ["".join(f"{unit:<{step}}" for unit in range(card["units"])).rstrip(), bar + "|"]


def _holding(holder: Json) -> str:
    how = {"card": "exclusive", "mig": "exclusive"}.get(holder["kind"], holder["kind"])
    words = [
        f"{holder['namespace']}/{holder['claim']}",
        f"{how} {holder['sharePercent']}% {holder['memoryMiB']}Mi" if holder["sharePercent"] else how,
        f"pod {', '.join(holder['pods'])}" if holder["pods"] else "",
        "being released" if holder["leaving"] else "",
    ]
    return "  ".join(filter(None, words))
