"""A pod that asks for a GPU by a device plugin's resource name, and has no claim."""

from dra_plugin.commands.explain.devices import amount
from dra_plugin.commands.explain.findings import Cause, Finding
from dra_plugin.commands.explain.snapshot import Snapshot
from dra_plugin.commands.report import some
from dra_plugin.model.claims import Json
from dra_plugin.model.names import DRIVER

_GPU_NAMES = ("nvidia.com/gpu", "nvidia.com/mig-", "amd.com/gpu", "gpu.intel.com/", "metax-tech.com/")
_LABEL = f"{DRIVER}/aliases"


def by_resource_name(pod: Json, cluster: Snapshot) -> Finding | None:
    containers = [*pod["spec"]["containers"], *(pod["spec"].get("initContainers") or [])]
    limits = (item for c in containers for item in (c.get("resources", {}).get("limits") or {}).items())
    names = sorted({name for name, count in limits if name.startswith(_GPU_NAMES) and amount(count)})
    if not names:
        return None
    if pod["spec"].get("nodeName"):
        served = "which is not this driver's to serve"
    elif cluster.nodes is None:
        served = "which needs a device plugin or an alias"
    else:
        offered = [node.get("status", {}).get("allocatable") or {} for node in cluster.nodes]
        missing = [name for name in names if not any(amount(each.get(name, 0)) for each in offered)]
        served = "which no node's device plugin offers" if missing else "which a device plugin serves"
        names = missing or names
    labels = cluster.namespace_labels
    is_labelled = labels is not None and labels.get(_LABEL) == "true"
    label = f"run `kubectl label namespace {cluster.namespace} {_LABEL}=true --overwrite` and "
    return Finding(
        Cause.NO_CLAIM,
        f"the pod has no claim, and asks for {some(names)}, {served}",
        f"For {DRIVER} to serve it, have an operator {'' if is_labelled else label}"
        "check that a GPUClass.spec.aliases has that name. Then make the pod again.",
        () if labels is None else (f"the namespace {'has' if is_labelled else 'lacks'} {_LABEL}=true",),
    )
