"""60 short pods of every kind from three namespaces, created at once and watched from outside."""

import json
import random
import re
import time

from tests.support.claim_watch import watching_claims
from tests.support.conflicts import Held, conflicts_among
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


def run_burst(lab, seed):
    """Checks that all finish and none meets a conflict. Returns the seconds taken and the claims' history."""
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

    with watching_claims() as history:
        started = time.monotonic()
        lab.kubectl("create", "-f", "-", stdin="\n".join(map(json.dumps, objects[1::2])))
        lab.until(have_finished, timeout=420, pause=1)
        seconds = time.monotonic() - started
    lab.finish()

    log = lab.run("plugin", "logs")[earlier:]
    check_none_met_a_conflict(log, history.doubled)
    check_no_card_was_booked_twice(log)
    assert log.count("Prepared claim") >= len(plan), log
    return seconds, history


def check_none_met_a_conflict(log, doubled):
    """But for claims that the scheduler gave overlapping exclusive devices, which only prepare can refuse.

    That race of 1.34.3 is rare and stays on its card. Wrong counters of ours would show on several.
    """
    cards = {device.partition("-mig-")[0] for device in doubled.values()}
    assert len(cards) <= 1, f"exclusive allocations overlap on several cards: {doubled}"
    excused = set()
    for line in log.splitlines():
        if met := re.search(r"\((\S+)\) meets a \w+ with the claims (.+)", line):
            assert doubled.keys() & {met[1], *met[2].split(", ")}, f"{line}\n\nin:\n{log}"
            excused.add(met[1])
        elif "Could not prepare" in line:
            assert any(f"({uid}): DeviceConflict" in line for uid in excused), f"{line}\n\nin:\n{log}"


def check_no_card_was_booked_twice(log):
    prepared = {}
    for verb, space, name, device in re.findall(
        r"(Prepared|Released) claim (\w+)/(\S+) \(\S+\)(?:: (\S+))?", log
    ):
        if verb == "Released":
            assert prepared.pop(name, None), log
        else:
            prepared[name] = Held(device, space, PERCENT)
            assert conflicts_among(prepared.values()) == [], log
    assert prepared == {}, log
