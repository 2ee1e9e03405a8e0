"""The soak's pods and kills. Each pod tells what it held and when, so no check rests on the plugin's log."""

import collections
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.support import lab_api
from tests.support.conflicts import Held, conflicts_among
from tests.support.manifests import WHOLE, claim, container, mig, opaque, pod, shared

NAMESPACES = ("red", "green", "blue")
IN_FLIGHT = 48
# The scheduler keeps no card free for a pod that needs all of one, so newcomers must hold back for it.
HOLD_BACK_S = 90
STUCK_S = 300
PODS_PER_SAMPLE = 50
# How containerd reports a start whose caller has gone. It kills the shim if that is still starting.
CANCELLED = re.compile("context canceled|failed to start shim: .*signal: killed")
# How many of 20 pods are of each kind, and their claim.
KINDS = {
    "whole": (2, claim("", WHOLE)),
    "passthrough": (1, claim("", WHOLE, config=[opaque("VfioDeviceConfig")])),
    "mig-1g": (8, claim("", mig("1g.10gb"))),
    "mig-3g": (1, claim("", mig("3g.40gb"))),
    "mps": (2, claim("", shared("mps", 25))),
    "mps-on-mig": (4, claim("", shared("mps", 25, "1g.10gb"))),
    "time-sliced": (2, claim("", shared("ts", 25))),
}
# All containers read one clock in /proc/uptime. The device must still be there at the end. A CUDA client may
# fail, since its daemon is killed with the supervisor.
SCRIPT = """
exec >/dev/termination-log 2>&1
read start _ </proc/uptime
case $0 in
mps*) client=$(timeout $1 /.gpu-sim/usr/bin/cuda-client --hold 2>&1) ;;
*) sleep $1 ;;
esac
case $0 in
passthrough) ls /dev/vfio ;;
*) nvidia-smi -L ;;
esac >/tmp/seen || { cat /tmp/seen; exit 1; }
read end _ </proc/uptime
echo "$start $end $(echo "$client" | grep -c '"mps": true') $(grep -c MIG /tmp/seen)"
cat /var/run/gpu-dra/*.json
"""


@dataclass(frozen=True)
class Run:
    pod: str
    kind: str
    held: Held
    start: float
    end: float
    had_daemon: bool
    seconds: float  # from the pod's creation


def template(kind, namespace):
    item = KINDS[kind][1]
    metadata = {"name": kind, "namespace": namespace}
    return item | {"kind": "ResourceClaimTemplate", "metadata": metadata, "spec": {"spec": item["spec"]}}


def double_bookings(runs):
    """Each set of pods that ran at one moment on devices that exclude each other."""
    found = []
    for run in runs:
        together = [other for other in runs if other.start <= run.start < other.end]
        if conflicts := conflicts_among([other.held for other in together]):
            involved = {held for conflict in conflicts for held in conflict}
            found.append([other for other in together if other.held in involved])
    return found


class Traffic:
    """Keeps IN_FLIGHT pods going. Kills happen beside that, one at a time."""

    def __init__(self, lab, sample):
        self._lab, self._sample = lab, sample
        self._flying = {}  # by name: when it was created, and its kind, namespace and seconds
        self._created = 0
        self._kubelet_killed = 0.0
        self.runs, self.kills, self.repeated = [], [], 0

    def run(self, plan):
        """Returns when every pod has ended."""
        waiting, jobs = collections.deque(plan), []
        with ThreadPoolExecutor(1) as beside:

            def has_ended():
                while waiting and len(self._flying) < IN_FLIGHT and not self._older_than(HOLD_BACK_S):
                    *wanted, victim = waiting.popleft()
                    self._create(*wanted)
                    if victim:
                        jobs.append(beside.submit(self._kill, victim))
                    if self._created % PODS_PER_SAMPLE == 0:
                        jobs.append(beside.submit(lambda: self._sample(len(self.runs))))
                self._collect()
                for job in jobs:
                    if job.done():
                        job.result()
                self._check_none_is_stuck()
                return not waiting and not self._flying and all(job.done() for job in jobs)

            try:
                self._lab.until(has_ended, timeout=float("inf"), pause=0.3)
            finally:
                beside.shutdown(cancel_futures=True)
        for job in jobs:
            job.result()

    def _kill(self, victim):
        if victim == "plugin":
            self._lab.run("plugin", "kill")
            self._lab.run("plugin", "start")
        elif victim == "supervisor":
            self._lab.run("supervisor", "kill")
        else:
            self._kubelet_killed = float("inf")
            self._lab.run("kubelet", "restart")
            self._kubelet_killed = time.monotonic()
        self.kills.append(victim)

    def _create(self, kind, namespace, seconds):
        self._created += 1
        name = f"{kind}-{self._created}"
        item = pod(name, [container("app") | {"command": ["sh", "-c", SCRIPT, kind, str(seconds)]}])
        item["spec"] |= {
            "restartPolicy": "Never",
            "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": kind}],
            # A network and a token would take much of a pod's time, and have nothing to do with cards.
            "hostNetwork": True,
            "automountServiceAccountToken": False,
        }
        item["metadata"]["namespace"] = namespace
        self._lab.apply(item)
        self._flying[name] = time.monotonic(), kind, namespace, seconds

    def _collect(self):
        ended = "metadata.namespace!=gpu-dra,status.phase!=Pending,status.phase!=Running"
        for item in self._lab.get("pods", "-A", f"--field-selector={ended}"):
            name, status = item["metadata"]["name"], item["status"]
            if name not in self._flying:  # it is being deleted
                continue
            created, kind, namespace, seconds = self._flying.pop(name)
            end = status.get("containerStatuses", [{}])[0].get("state", {}).get("terminated", {})
            if created < self._kubelet_killed and CANCELLED.search(end.get("message", "")):
                self.repeated += 1
                self._create(kind, namespace, seconds)
            else:
                assert status["phase"] == "Succeeded", f"{name}: {json.dumps(status, indent=1)}"
                self.runs.append(_read(name, kind, namespace, end["message"], time.monotonic() - created))
            lab_api.request("DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}")

    def _older_than(self, seconds):
        return [name for name, (created, *_) in self._flying.items() if time.monotonic() > created + seconds]

    def _check_none_is_stuck(self):
        stuck = self._older_than(STUCK_S)
        assert not stuck, f"{stuck} have not ended after {STUCK_S} s\n{self._lab.describe()[-20000:]}"


def _read(name, kind, namespace, message, seconds):
    head, _, request = message.partition("\n")
    start, end, daemons, partitions = head.split()
    (device,) = json.loads(request)["devices"]
    assert int(partitions) == ("mig" in kind), f"{name} saw {partitions} MIG devices"
    held = Held(device["name"], namespace, device["sharePercent"])
    return Run(name, kind, held, float(start), float(end), daemons != "0", seconds)
