"""This node's holdings: the claim records, in memory and on disk."""

import threading
from collections.abc import Callable
from pathlib import Path

from dra_plugin import metrics
from dra_plugin.model.rules import Entry
from dra_plugin.model.terms import KINDS
from dra_plugin.node.records import ClaimRecord, Store


class Ledger:
    """A record is changed only under the lock of its claim and those of its cards."""

    def __init__(self, folder: Path, changed: Callable[[], None]) -> None:
        self._store = Store(folder, ClaimRecord)
        self._changed = changed
        self._condition = threading.Condition()
        self.revision = 0
        records, self.unreadable = self._store.load()
        self._records = {record.uid: record for record in records}
        for kind in KINDS:
            metrics.HOLDINGS.labels(kind).set_function(self._counter(kind))

    def get(self, uid: str) -> ClaimRecord | None:
        return self._records.get(uid)

    def records(self) -> list[ClaimRecord]:
        with self._condition:
            return list(self._records.values())

    def entries(self) -> list[Entry]:
        """Leaving claims are included: they hold their devices until those are really free."""
        return [Entry(record.uid, holding) for record in self.records() for holding in record.holdings]

    def put(self, record: ClaimRecord) -> None:
        self._store.save(record)
        self.remember(record)

    def remember(self, record: ClaimRecord) -> None:
        """Change a record in memory alone, where losing the change in a crash does no harm."""
        with self._condition:
            self._records[record.uid] = record
            self._announce()

    def drop(self, uid: str) -> None:
        self._store.delete(uid)
        with self._condition:
            self._records.pop(uid, None)
            self._announce()

    def replace_unreadable(self, uid: str, record: ClaimRecord | None) -> None:
        self._store.keep_copy(uid)
        if record:
            self.put(record)
        else:
            self.drop(uid)
        self.unreadable.remove(uid)

    def wait_for_change(self, revision: int, timeout: float) -> bool:
        with self._condition:
            return self._condition.wait_for(lambda: self.revision != revision, timeout)

    def _announce(self) -> None:
        self.revision += 1
        self._condition.notify_all()
        self._changed()

    def _counter(self, kind: str) -> Callable[[], float]:
        return lambda: sum(e.holding.kind == kind and not e.holding.admin for e in self.entries())
