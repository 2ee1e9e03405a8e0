"""The JSON file per request that tells a workload what it really got."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from dra_plugin.model.claims import Json
from dra_plugin.model.holdings import Enforcement, Holding, enforcement
from dra_plugin.model.names import placement_named
from dra_plugin.node.files import has_content, write_atomically
from dra_plugin.node.records import ClaimRecord
from partition.cards import Card
from partition.vendor import Mount

_IN_CONTAINER = "/var/run/gpu-dra"
_MAX_CLAIM_IN_NAME = 180  # with a request's name, a file name stays under 255 bytes


class RequestFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, record: ClaimRecord, cards: Mapping[str, Card]) -> dict[str, Mount]:
        """Returns each request's mount. Its name has the claim too: two often use one request name."""
        mounts = {}
        claim = (record.name_in_pod or record.name)[:_MAX_CLAIM_IN_NAME]
        for index, request in enumerate(dict.fromkeys(h.parent_request for h in record.holdings)):
            devices = [
                _describe(h, cards[h.card], record.holder.thread_percent)
                for h in record.holdings
                if h.parent_request == request
            ]
            data = json.dumps({"granted": True, "reason": "", "devices": devices}, indent=2).encode() + b"\n"
            path = self._folder / f"{record.uid}.{index}.json"
            if not has_content(path, data):
                write_atomically(path, data, 0o644, durable=False)
            mounts[request] = Mount(str(path), f"{_IN_CONTAINER}/{claim}.{request}.json")
        return mounts

    def remove(self, uid: str) -> None:
        for path in self._folder.glob(f"{uid}.*"):
            path.unlink(missing_ok=True)

    def remove_all_but(self, uids: Collection[str]) -> None:
        for path in self._folder.iterdir():
            if path.name.partition(".")[0] not in uids:
                path.unlink(missing_ok=True)


def _describe(holding: Holding, card: Card, thread_percent: int | None) -> Json:
    placement = placement_named(card, holding.device) or card.whole
    usage = holding.usage
    limit = usage and usage.memory_limit_mib
    enforced = enforcement(card, placement, holding.strategy) if limit else Enforcement.NONE
    return {
        "name": holding.device,
        "productName": card.product_name,
        "gpuUUID": card.uuid,
        "pciAddress": card.address,
        "partitionProfile": placement.profile,
        "strategy": holding.strategy,
        "sharePercent": usage.percent if usage else 100,
        "memoryMiB": usage.memory_mib if usage else placement.memory_mib,
        "memoryLimitMiB": None if enforced is Enforcement.NONE else limit,
        "memoryEnforcement": enforced,
        "activeThreadPercentage": thread_percent if holding.kind == "mps" else None,
        "timeSliceInterval": usage.time_slice if usage and holding.kind == "ts" else None,
    }
