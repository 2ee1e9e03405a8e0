"""What prepare, release and housekeeping work with."""

from dataclasses import dataclass

from dra_plugin.node.cdi import Specs
from dra_plugin.node.cluster import Cluster
from dra_plugin.node.hardware import Hardware
from dra_plugin.node.inventory import Inventory
from dra_plugin.node.ledger import Ledger
from dra_plugin.node.locks import Locks


@dataclass(frozen=True)
class Parts:
    pool: str
    cluster: Cluster
    inventory: Inventory
    ledger: Ledger
    hardware: Hardware
    specs: Specs
    claim_locks: Locks
