"""Finds the device plugins that serve this node's cards. Neither side would see the other's pods."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path

from dra_plugin.model.withdrawals import DEPLOY, Cause, Withdrawal
from partition.host import Host

log = logging.getLogger(__name__)

# The kubelet keeps it here whatever its root is.
_CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
_HANDED_OVER = f"{DEPLOY}device-plugin"
_RESOURCES = {
    # A capital starts the names of cards for virtual machines. The other names there are network cards'.
    "nvidia": re.compile(r"nvidia\.com/(p?gpu|mig-|[A-Z])"),
    "amd": re.compile(r"amd\.com/(gpu|[a-z]px_nps)"),
    "intel": re.compile(r"gpu\.intel\.com/"),
    "metax": re.compile(r"metax-tech\.com/"),
}


@dataclass(frozen=True)
class _Checkpoint:
    registered: frozenset[str] = frozenset()
    users: frozenset[tuple[str, str]] = frozenset()  # each resource and the UID of a pod that was given it


class DevicePlugins:
    def __init__(self, host: Host, kubelet_root: Path) -> None:
        self._path = host.local(_CHECKPOINT)
        self._pods = host.local(f"{kubelet_root}/pods")
        self._last: tuple[object, _Checkpoint] = (None, _Checkpoint())

    def withdrawals(self, labels: Mapping[str, str], allocatable: Set[str]) -> Iterator[Withdrawal]:
        """`allocatable` are the resources of which the Node has any."""
        checkpoint = self._read()
        for vendor, pattern in _RESOURCES.items():
            registered = sorted(filter(pattern.match, checkpoint.registered))
            users = sorted(user for user in checkpoint.users if pattern.match(user[0]))
            if serving := sorted(filter(pattern.match, allocatable)):
                message = f"a device plugin serves {serving[0]} on this node; stop it to hand the cards over"
            elif user := next((user for user in users if self._may_run(user[1])), None):
                message = "the pod with the UID {1} still has {0} from a device plugin".format(*user)
            # The Node shows none for a while after a restart of the plugin, the kubelet or the machine.
            elif registered and not (vendor == "nvidia" and labels.get(_HANDED_OVER) == "false"):
                message = (
                    f"the kubelet waits up to 5 minutes for the device plugin of {registered[0]} to return"
                )
                message += f"; the label {_HANDED_OVER}=false says that it will not" * (vendor == "nvidia")
            else:
                continue
            yield Withdrawal(Cause.DEVICE_PLUGIN, message, vendor)

    def _may_run(self, uid: str) -> bool:
        """The checkpoint keeps pods that are long gone. One that has ended has had its volumes removed."""
        try:
            kinds = list((self._pods / uid / "volumes").iterdir())
            return not kinds or any(os.listdir(kind) for kind in kinds)
        except OSError:
            return False

    def _read(self) -> _Checkpoint:
        try:
            facts = self._path.stat()
        except OSError:
            return _Checkpoint()
        stamp, (known, checkpoint) = (facts.st_ino, facts.st_mtime_ns, facts.st_size), self._last
        if stamp != known:
            try:
                data = json.loads(self._path.read_bytes())["Data"]
                users = ((e["ResourceName"], e["PodUID"]) for e in data.get("PodDeviceEntries") or ())
                checkpoint = _Checkpoint(frozenset(data.get("RegisteredDevices") or ()), frozenset(users))
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                log.warning(
                    "The kubelet's %s cannot be read, so it counts as unchanged: %r", _CHECKPOINT, error
                )
            self._last = (stamp, checkpoint)
        return checkpoint
