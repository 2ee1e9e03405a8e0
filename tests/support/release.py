"""The chart's release in the lab."""

from hack.cluster import layout


def upgrade(lab, *settings):
    values = (f"--set={setting}" for setting in settings)
    lab.exec(
        "helm", "upgrade", "-n", "gpu-dra", "gpu-dra", str(layout.CHART), "--reset-then-reuse-values", *values
    )


def plugin_pods(lab):
    return lab.get("pods", "-n", "gpu-dra", "-l", "app.kubernetes.io/component=kubelet-plugin")


def is_replaced(lab, old):
    pods = plugin_pods(lab)
    return len(pods) == 1 and pods[0]["metadata"]["uid"] != old["metadata"]["uid"] and pods[0]
