"""60 short pods of every kind from three namespaces, created at once and watched from outside."""

import json
import random
import re
import subprocess
import threading
import time

from tests.support.conflicts import Held, conflicts_among
from tests.support.lab import LAB
from tests.support.manifests import WHOLE, mig, shared, workload

PERCENT = 25
KINDS = [
    WHOLE,
    mig("1g.10gb"),
    mig("3g.40gb"),
    shared("mps", PERCENT),
    shared("mps", PERCENT, "1g.10gb"),
    shared("ts", PERCENT),
]
NAMESPACES = ["red", "green", "blue"]


class VerdictWatch:
    """For each allocation that waits for a verdict: seconds until each verdict was stored."""

    def __init__(self):
        self.delays = {}
        self._started = {}
        path = "/apis/resource.k8s.io/v1/resourceclaims?watch=true"
        command = [LAB, "exec", "--", "kubectl", "get", "--raw", path]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL)
        self._reader = threading.Thread(target=self._read)

    def __enter__(self):
        self._reader.start()
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._reader.join()
        self._process.communicate()

    def _read(self):
        for line in self._process.stdout:
            status, now = json.loads(line)["object"].get("status", {}), time.monotonic()
            for result in status.get("allocation", {}).get("devices", {}).get("results", []):
                if share := result.get("shareID"):
                    delays = self.delays.setdefault(share, {})
                    started = self._started.setdefault(share, now)
                    for condition in (c for entry in status.get("devices", []) for c in entry["conditions"]):
                        delays.setdefault(condition["type"], now - started)


def run_burst(lab, seed):
    """Checks that all finish and none meets a conflict. Returns the seconds taken and verdicts' delays."""
    plan = [(kind, NAMESPACES[n % 3]) for kind in KINDS for n in range(10)]
    random.Random(seed).shuffle(plan)
    objects = []
    for n, (kind, space) in enumerate(plan):
        claim, pod = workload(f"burst-{n}", kind, namespace=space, command=["sleep", "2"])
        pod["spec"]["restartPolicy"] = "Never"
        objects += [claim, pod]
    lab.make_namespaces(*NAMESPACES)
    lab.apply(*objects[::2])
    earlier = len(lab.run("plugin", "logs"))

    def have_finished():
        return len(lab.get("pods", "-A", "--field-selector=status.phase=Succeeded")) == len(plan)

    with VerdictWatch() as watch:
        started = time.monotonic()
        lab.kubectl("create", "-f", "-", stdin="\n".join(map(json.dumps, objects[1::2])))
        lab.until(have_finished, timeout=420, pause=1)
        seconds = time.monotonic() - started
    lab.finish()

    log = lab.run("plugin", "logs")[earlier:]
    assert not re.search("meets a|Could not prepare", log), log
    prepared = {}
    for verb, space, name, device in re.findall(
        r"(Prepared|Released) claim (\w+)/(\S+) \(\S+\)(?:: (\S+))?", log
    ):
        if verb == "Released":
            del prepared[name]
        else:
            prepared[name] = Held(device, space, PERCENT)
            assert conflicts_among(prepared.values()) == []
    assert (log.count("Prepared claim") >= 60, prepared) == (True, {})
    return seconds, list(watch.delays.values())
