"""Checks claims, templates and classes, and steers the claims that are generated for pods."""

from collections.abc import Iterator

from dra_plugin.control import cel
from dra_plugin.control.denial import Denial
from dra_plugin.control.known_classes import Classes, is_our_entry, names_driver, our_entries
from dra_plugin.model.claims import Json
from dra_plugin.model.config import MigDeviceConfig, VfioDeviceConfig, parse_config
from dra_plugin.model.names import DRIVER, MEMORY, SHARE_PERCENT, Strategy
from dra_plugin.model.quantity import parse_bytes
from dra_plugin.model.refusal import Refusal, quoted

_MAX_SELECTORS = 32


def check_config(holder: Json, path: str) -> None:
    """With the node's own parser, so that the two cannot disagree."""
    for index, entry in enumerate(holder.get("config") or []):
        if is_our_entry(entry):
            try:
                parse_config(entry["opaque"].get("parameters"))
            except Refusal as refusal:
                raise Denial(f"{path}.config[{index}].opaque: {refusal.message}") from None


def check_claim(spec: Json, path: str, classes: Classes) -> None:
    devices = spec.get("devices") or {}
    check_config(devices, f"{path}.devices")
    for field, _, request in _requests(devices):
        amounts = (request.get("capacity") or {}).get("requests") or {}
        if amounts and (_is_ours(request, classes) or any(name.startswith(f"{DRIVER}/") for name in amounts)):
            _check_capacity(amounts, f"{path}.devices.{field}.capacity.requests")


def steer_claim(claim: Json, namespace: str, classes: Classes) -> None:
    """Adds the selectors that spare the pod a refusal, which costs it about 7 s."""
    devices = claim["spec"].get("devices") or {}
    for _, names, request in _requests(devices):
        if request.get("adminAccess"):
            continue
        known = classes.find(request.get("deviceClassName", ""))
        own = [e for e in our_entries(devices) if not e.get("requests") or set(names) & set(e["requests"])]
        parameters = [*(known.parameters if known else ()), *(e["opaque"].get("parameters") for e in own)]
        amounts = (request.get("capacity") or {}).get("requests") or {}
        if not (own or (known and known.is_ours) or names_driver(request) or MEMORY in amounts):
            continue
        selectors = request.get("selectors") or []
        for selector in (cel.not_held_by_others(namespace), *_implied(parameters)):
            if selector not in selectors and len(selectors) < _MAX_SELECTORS:
                selectors = request["selectors"] = [*selectors, selector]


def _requests(devices: Json) -> Iterator[tuple[str, tuple[str, ...], Json]]:
    """Each request or subrequest, with its field and the names by which configuration refers to it."""
    for index, request in enumerate(devices.get("requests") or []):
        name = request.get("name", "")
        if request.get("exactly"):
            yield f"requests[{index}].exactly", (name,), request["exactly"]
        for number, option in enumerate(request.get("firstAvailable") or []):
            yield (
                f"requests[{index}].firstAvailable[{number}]",
                (name, f"{name}/{option.get('name')}"),
                option,
            )


def _is_ours(request: Json, classes: Classes) -> bool:
    known = classes.find(request.get("deviceClassName", ""))
    return names_driver(request) or bool(known and known.is_ours)


def _check_capacity(amounts: Json, path: str) -> None:
    """The scheduler passes over a device that lacks a capacity, so the pod would wait for ever."""
    for name, amount in amounts.items():
        if name not in (SHARE_PERCENT, MEMORY):
            meant = MEMORY if "mem" in name.lower() else SHARE_PERCENT
            raise Denial(f"{path}: no GPU has the capacity {quoted(name)}; write {meant}, exactly so")
        size = parse_bytes(str(amount))
        if name == SHARE_PERCENT and not (str(amount).isdigit() and size and size <= 100):
            raise Denial(f"{path}.{name}: {quoted(amount)} is not a whole number from 1 to 100")
        if name == MEMORY and size != 0 and (size is None or size < 2**20):
            raise Denial(f"{path}[{name}]: {quoted(amount)} is not a quantity of at least 1Mi, such as 8Gi")


def _implied(parameters: list[object]) -> list[Json]:
    """The last configuration for each type of device wins whole, as on the node."""
    strategies: dict[str, Strategy | None] = {}
    for each in parameters:
        try:
            config = parse_config(each)
        except Refusal:
            return []  # validation refuses it next
        sharing = None if isinstance(config, VfioDeviceConfig) else config.sharing
        device_type = "partition" if isinstance(config, MigDeviceConfig) else "physical"
        strategies[device_type] = sharing.chosen if sharing else None
    return [
        cel.shared_only_by(strategy, device_type) for device_type, strategy in strategies.items() if strategy
    ]
