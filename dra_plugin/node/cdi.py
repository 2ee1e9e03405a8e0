"""CDI specs: one file per claim, from which the runtime gives containers their devices."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path

from dra_plugin.model.claims import Holding, Json
from dra_plugin.model.names import DRIVER, placement_named
from dra_plugin.node.files import TEMPORARY, has_content, write_atomically
from dra_plugin.node.records import ClaimRecord
from partition.cards import Card
from partition.converge import is_provided
from partition.errors import HardwareError
from partition.vendor import Edits, Mount, Vendor

# The lowest that allows a name to start with a digit, and the highest that containerd 1.7.0 reads.
_VERSION = "0.5.0"
_KIND = f"{DRIVER}/claim"
_PREFIX = f"{DRIVER}-claim_"


def cdi_id(record: ClaimRecord, index: int) -> str:
    return f"{_KIND}={_name(record, index)}"


class Specs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(
        self, record: ClaimRecord, cards: Mapping[str, tuple[Vendor, Card]], drivers: Sequence[Edits]
    ) -> None:
        """Write a complete spec, or raise and write nothing."""
        spec = {
            "cdiVersion": _VERSION,
            "kind": _KIND,
            "devices": [
                {
                    "name": _name(record, index),
                    "containerEdits": _render(_edits(holding, *cards[holding.card])),
                }
                for index, holding in enumerate(record.holdings)
            ],
            "containerEdits": _render(_merged(drivers)),
        }
        path, data = self._path(record.uid), json.dumps(spec).encode()
        if not has_content(path, data):  # every write makes the runtime read all specs again
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data, 0o644, durable=False)  # start-up writes them again

    def remove(self, uid: str) -> None:
        self._path(uid).unlink(missing_ok=True)

    def remove_all_but(self, uids: Iterable[str]) -> None:
        keep = {self._path(uid) for uid in uids}
        for path in self._folder.glob(f"{_PREFIX}*"):
            if path not in keep and path.suffix in (".json", TEMPORARY):
                path.unlink(missing_ok=True)

    def _path(self, uid: str) -> Path:
        return self._folder / f"{_PREFIX}{uid}.json"


def _name(record: ClaimRecord, index: int) -> str:
    """The UID keeps a runtime's stale cache from answering; the index tells observers of one device apart."""
    return f"{record.uid}-{index}-{record.holdings[index].device}"


def _edits(holding: Holding, vendor: Vendor, card: Card) -> Edits:
    placement = placement_named(card, holding.device)
    own = vendor.device_edits(card, placement) if placement and is_provided(card, placement) else None
    if holding.admin:
        return _merged([vendor.observer_edits(card), own or Edits()])
    if own is None:
        raise HardwareError(f"card {card.address} does not provide {holding.device} now")
    return own


def _merged(parts: Sequence[Edits]) -> Edits:
    return Edits(
        **{
            f.name: tuple(dict.fromkeys(item for p in parts for item in getattr(p, f.name)))
            for f in fields(Edits)
        }
    )


def _render(edits: Edits) -> Json:
    rendered = {
        "env": list(edits.env),
        "deviceNodes": [
            {"path": n.path, "type": "c", "major": n.major, "minor": n.minor, "fileMode": n.mode}
            for n in edits.nodes
        ],
        "mounts": [
            {"hostPath": m.host_path, "containerPath": m.container_path, "options": _options(m)}
            for m in edits.mounts
        ],
        "hooks": [
            {"hookName": "createContainer", "path": args[0], "args": list(args)} for args in edits.hooks
        ],
    }
    return {key: value for key, value in rendered.items() if value}


def _options(mount: Mount) -> list[str]:
    return ["noexec" if mount.writable else "ro", "nosuid", "nodev", "rbind", "rprivate"]
