"""Reads `gpu.deckhouse.io/<DeviceClass>: N` from a container's resources."""

import re

from dra_plugin.control.asks import MAX_DEVICES, Ask
from dra_plugin.control.denial import Denial, nearest
from dra_plugin.control.gpu_class import UNITS_LABEL
from dra_plugin.control.known_classes import Classes
from dra_plugin.model.claims import Json
from dra_plugin.model.config import ONLY_MPS
from dra_plugin.model.names import DRIVER
from dra_plugin.model.refusal import quoted

_PREFIX = f"{DRIVER}/"
_MAX_CLASSES = 8
_SLICED_PARTITION = re.compile(r".*-[0-9]+g\.?[0-9]+gb(-[a-z]+)?-ts-percent")


def class_named(resource: str) -> str | None:
    name = resource.strip().lower()
    return name.removeprefix(_PREFIX).strip() if name.startswith(_PREFIX) else None


def has_asks(container: Json) -> bool:
    resources = container.get("resources") or {}
    amounts = (pair for part in ("limits", "requests") for pair in (resources.get(part) or {}).items())
    return any(class_named(key) is not None and str(amount).strip() != "0" for key, amount in amounts)


def take_asks(container: Json, path: str, classes: Classes) -> list[Ask]:
    """Removes them from the container."""
    amounts: dict[str, tuple[str, str]] = {}
    for part in ("limits", "requests"):
        listed = (container.get("resources") or {}).get(part) or {}
        for key in list(listed):
            if (name := class_named(key)) is not None:
                field, amount = f"{path}.resources.{part}[{quoted(key)}]", str(listed.pop(key)).strip()
                first, other = amounts.setdefault(name, (field, amount))
                if amount != other:
                    raise Denial(f"{field}: {quoted(amount)} must equal {quoted(other)} in {first}")
    if len(amounts) > _MAX_CLASSES:
        raise Denial(f"{path}.resources: {len(amounts)} classes of GPU; the limit is {_MAX_CLASSES}")
    asks = [ask for name, found in sorted(amounts.items()) if (ask := _ask(name, *found, classes))]
    if sum(ask.device_class.endswith("-mps-percent") for ask in asks) > 1:
        raise Denial(f"{path}.resources: a container can reach one MPS daemon, so it can have one MPS share")
    return asks


def units_of(name: str, field: str, classes: Classes) -> int:
    known = classes.find(name)
    if known and known.units:
        return known.units
    if known:
        problem = f"DeviceClass {quoted(name)} has no label {UNITS_LABEL}, so it can be used in a claim only"
    elif _SLICED_PARTITION.fullmatch(name):
        problem = ONLY_MPS
    else:
        problem = f"get DeviceClass {quoted(name)}: deviceclasses.resource.k8s.io {quoted(name)} not found"
    similar = nearest(name, classes.by_name())
    hint = f"the nearest names are {', '.join(similar)}" if similar else "see `kubectl get gpuclasses`"
    raise Denial(f"{problem}; {hint} (in {field})")


def _ask(name: str, field: str, amount: str, classes: Classes) -> Ask | None:
    if amount == "0":  # how charts say "no GPU"
        return None
    is_share = units_of(name, field, classes) == 100
    most, unit = (100, "a percentage") if is_share else (MAX_DEVICES, "a number of devices")
    if not re.fullmatch(r"[0-9]{1,3}", amount) or not 1 <= int(amount) <= most:
        raise Denial(f"{field}: {quoted(amount)} is not {unit} from 1 to {most}")
    return (
        Ask(device_class=name, percent=int(amount)) if is_share else Ask(device_class=name, count=int(amount))
    )
