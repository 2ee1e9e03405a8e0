"""Every adapter. A new vendor needs a line here, and nothing else outside its own module."""

from partition.host import Host
from partition.nvidia.adapter import Nvidia
from partition.vendor import Vendor


def all_vendors(host: Host, cdi_hook: str | None = None, has_limit_hook: bool = False) -> list[Vendor]:
    """The first that recognises a card handles it. None starts anything until it is given a card."""
    return [Nvidia(host, cdi_hook, has_limit_hook=has_limit_hook)]
