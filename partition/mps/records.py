"""What the next supervisor needs to know of a daemon. It is of use only until the node reboots."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from partition.mps.client import DaemonSpec

_VERSION = 1
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Record:
    boot_id: str
    spec: DaemonSpec | None = None  # None: nothing is to run
    run_id: str = ""  # empty until a start has succeeded
    restarts: int = 0
    last_failure: str = ""


def save(path: Path, record: Record) -> None:
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_text(json.dumps({"version": _VERSION, **asdict(record)}))
    os.replace(draft, path)


def load(path: Path) -> Record:
    """Ignores unknown fields. Raises ValueError for a record that is damaged or of another version."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
        data = json.loads(path.read_bytes())
        if data["version"] != _VERSION:
            raise ValueError(f"it has version {data['version']!r}, not {_VERSION}")
        return Record(
            str(data["boot_id"]),
            DaemonSpec.from_json(data["spec"]) if data["spec"] else None,
            str(data.get("run_id", "")),
            int(data.get("restarts", 0)),
            str(data.get("last_failure", "")),
        )
    except (OSError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(repr(error)) from None
