"""Stand-ins for the GPU Operator's DaemonSets. Being pods, they end with `hack/lab reset`."""

import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

from hack import cluster
from tests.support.lab import LAB

NAMESPACE = "gpu-operator"
DEPLOY = "nvidia.com/gpu.deploy."


def start(lab, name, container=None, **spec):
    """Like the Operator's own, it runs where the node's label for it is true."""
    labels = {"app": name}
    spec |= {
        "nodeSelector": {DEPLOY + name: "true"},
        "terminationGracePeriodSeconds": 1,
        "containers": [{"name": name, "image": "lab.local/workload:1", **(container or {})}],
    }
    lab.apply(
        {
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": {"name": name, "namespace": NAMESPACE},
            "spec": {
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": spec},
            },
        }
    )
    lab.kubectl("label", "node", "lab-node", "--overwrite", f"{DEPLOY}{name}=true")


def start_device_plugin(lab):
    """In the plugin's image, which has Python, gRPC and pynvml."""
    image = lab.get("daemonset", "gpu-dra", "-n", "gpu-dra")["spec"]["template"]["spec"]["containers"][0]
    source = Path(__file__).with_name("device_plugin.py").read_text()
    sockets = "/var/lib/kubelet/device-plugins"
    container = {
        "image": image["image"],
        "command": ["python", "-c", source, str(cluster.sim_root())],
        "volumeMounts": [{"name": "sockets", "mountPath": sockets}],
    }
    start(lab, "device-plugin", container, volumes=[{"name": "sockets", "hostPath": {"path": sockets}}])


@contextmanager
def monitor(lab, pci):
    """The simulated monitor holds the card while dcgm-exporter has a running pod. The Event says so."""
    holding = threading.Event()
    form = '-o=jsonpath={.type} {.object.metadata.name} {.object.status.phase}{"\\n"}'
    watch = ("get", "pods", "-n", NAMESPACE, "-l", "app=dcgm-exporter", "--watch", "--output-watch-events")

    def follow(lines):
        running = set()
        for kind, name, phase in map(str.split, lines):
            running = running | {name} if kind != "DELETED" and phase == "Running" else running - {name}
            if bool(running) != holding.is_set():
                lab.sim.set_monitor(pci, bool(running) and lab.sim.driver_of(pci) == "nvidia")
                (holding.set if running else holding.clear)()

    start(lab, "dcgm-exporter")
    with subprocess.Popen(
        [LAB, "exec", "--", "kubectl", *watch, form], stdout=subprocess.PIPE, text=True
    ) as pods:
        follower = threading.Thread(target=follow, args=(pods.stdout,))
        follower.start()
        try:
            lab.until(holding.is_set)
            yield holding
        finally:
            pods.terminate()
            follower.join()
