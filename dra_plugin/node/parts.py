"""What prepare, release and housekeeping work with."""

from dataclasses import dataclass

from dra_plugin.node.admission import Admission
from dra_plugin.node.cdi import Specs
from dra_plugin.node.cluster import Cluster
from dra_plugin.node.daemons import Daemons
from dra_plugin.node.hardware import Hardware
from dra_plugin.node.inventory import Inventory
from dra_plugin.node.ledger import Ledger
from dra_plugin.node.locks import Locks
from dra_plugin.node.records import ClaimRecord
from partition.vfio.passthrough import Passthrough


@dataclass(frozen=True)
class Parts:
    pool: str
    cluster: Cluster
    inventory: Inventory
    ledger: Ledger
    hardware: Hardware
    specs: Specs
    daemons: Daemons
    admission: Admission
    claim_locks: Locks
    passthrough: Passthrough

    def is_running(self, record: ClaimRecord) -> bool:
        """Whether the kubelet has been given this claim's devices in this boot, so that pods may use them."""
        return record.boot_id == self.hardware.boot_id and self.ledger.is_complete(record.uid)
