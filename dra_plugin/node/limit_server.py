"""Sets a container's memory limits for our runtime hook, which is static and so cannot load the driver.

The hook sends `1 PCI-ADDRESS SOFT HARD CGROUP` on one line. Any answer but `ok` fails the container.
"""

import logging
import re
import socketserver
from pathlib import Path

from dra_plugin.node.inventory import Inventory
from dra_plugin.node.unix_server import UnixServer
from partition.errors import HardwareError

log = logging.getLogger(__name__)

_REQUEST = re.compile(r"1 (\S+) ([0-9]{1,19}) ([0-9]{1,19}) (/[ -~]+)\n")
_MAX_LINE = 8192


def answer(inventory: Inventory, line: str) -> str:
    request = _REQUEST.fullmatch(line)
    if request is None or ".." in request[4].split("/"):
        return "the GPU plugin does not understand the request of its limit hook"
    address, soft, hard, cgroup = request.groups()
    slot = inventory.slot(address)
    try:
        if slot is None:
            raise HardwareError(f"this node has no card {address}")
        slot.vendor.limit_memory(slot.pci, cgroup, int(soft), int(hard))
    except HardwareError as error:
        log.warning("Could not limit the memory of cgroup %s: %s", cgroup, error)
        return f"the GPU memory limit was not set: {error}"
    return "ok"


def serve_limits(path: Path, inventory: Inventory) -> UnixServer:
    class Handler(socketserver.StreamRequestHandler):
        timeout = 10

        def handle(self) -> None:
            line = self.rfile.readline(_MAX_LINE).decode(errors="replace")
            self.wfile.write(f"{answer(inventory, line)}\n".encode())

    return UnixServer(path, Handler)
