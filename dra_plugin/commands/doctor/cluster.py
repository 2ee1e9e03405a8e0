"""Checks of the cluster, which need no more than the plugin's own permissions."""

import re
from collections.abc import Sequence

from dra_plugin.commands.doctor.check import Check, Result
from dra_plugin.commands.report import counted, missing_crd
from dra_plugin.model.claims import Json
from dra_plugin.model.grants import Access
from dra_plugin.model.names import is_no_gpu
from dra_plugin.model.terms import Layout, Terms

Version = tuple[int, int, int]

_EVER = 999
# The releases that are known to have each, first and last.
_DEFECTS: list[tuple[Result, str, list[tuple[Version, Version]]]] = [
    (
        Result.FAULT,
        "allocationMode: All on a device with counters crashes the scheduler",
        [((1, 35, 0), (1, 35, 5)), ((1, 36, 0), (1, 36, 1))],
    ),
    (
        Result.WARNING,
        "it checks capacity against the wrong device, and can crash; the plugin's pads avoid that",
        [((1, 34, 0), (1, 34, _EVER))],
    ),
    (
        Result.WARNING,
        "it hands out a card that has shares; the plugin blocks such offers",
        [((1, 34, 0), (1, 36, 1))],
    ),
    (
        Result.WARNING,
        "under load it can give one device to two claims; the plugin refuses the second",
        [((1, 34, 0), (1, 34, 3)), ((1, 35, 0), (1, 35, 0))],
    ),
    (
        Result.WARNING,
        "a device that it passes over for a taint or a constraint can hide free ones on the same card",
        [((1, 34, 0), (1, 36, 2))],
    ),
    (
        Result.WARNING,
        "a toleration does not save a pod from eviction, and distinctAttribute does not compare values",
        [((1, 34, 0), (1, 34, _EVER))],
    ),
]


def scheduler(git_version: str) -> Check:
    """The scheduler's own version cannot be read, so the API server's stands for it."""
    if not (match := re.match(r"v([0-9]+)\.([0-9]+)\.([0-9]+)", git_version)):
        return Check(Result.UNKNOWN, f"the API server's version, {git_version}, is not understood")
    version = int(match[1]), int(match[2]), int(match[3])
    if version < (1, 34, 0):
        return Check(Result.FAULT, f"{git_version} has no resource.k8s.io/v1", "Upgrade to 1.34 or later.")
    found = [(result, text) for result, text, spans in _DEFECTS if any(a <= version <= b for a, b in spans)]
    if not found:
        return Check(
            Result.OK, f"no defect is known to this release in {git_version}, the API server's version"
        )
    message = f"the scheduler of {git_version}, the API server's version, has known defects"
    remedy = "Most are mended in 1.36.2." if version < (1, 36, 2) else "Upgrade when a release has the fix."
    if found[0][0] is Result.FAULT:
        remedy = "Upgrade the control plane to 1.35.6, 1.36.2 or later."
    return Check(found[0][0], message, remedy, tuple(text for _, text in found))


def feature_gates(terms: Terms) -> Check:
    gates = {
        "DRAPartitionableDevices": (
            terms.layout is not Layout.PLAIN,
            "nothing is carved on demand or shared",
        ),
        "DRAConsumableCapacity": (terms.consumable_capacity, "nothing is shared"),
        "DRADeviceBindingConditions": (terms.binding_conditions, "conflicts are refused only after bind"),
    }
    if terms.policy.evict:
        gates["DRADeviceTaints"] = (terms.taints, "no pod is evicted from a failed device")
    if not (off := {gate: effect for gate, (is_on, effect) in gates.items() if not is_on}):
        return Check(Result.OK, f"the API server has {', '.join(gates)}; the scheduler's cannot be seen")
    remedy = (
        f"Give the API server and the scheduler --feature-gates={','.join(f'{gate}=true' for gate in off)}."
    )
    if "DRADeviceTaints" in off:
        remedy += (
            " DRADeviceTaints is for the controller manager too, and on 1.34 needs"
            " --runtime-config=resource.k8s.io/v1alpha3=true on the API server."
        )
    details = tuple(f"{gate}: {effect}" for gate, effect in off.items())
    return Check(Result.WARNING, "some are off", remedy, details)


def grants(access: Access | None, has_crd: bool) -> Check:
    """`access` is None if the plugin does not say."""
    is_required = bool(access and access.required)
    result = Result.FAULT if is_required else Result.WARNING
    effect = "no pod gets a card" if is_required else "no card can be reserved"
    if not has_crd:
        fault, remedy = missing_crd("GPUGrant")
        return Check(result, f"{fault}, so {effect}", remedy)
    if access is None:
        return Check(Result.OK, "the GPUGrant CRD is installed")
    if not access.is_readable:
        remedy = "Read the plugin's log, and check that its ClusterRole is this release's."
        return Check(result, f"the plugin cannot read the GPUGrants, so {effect}", remedy)
    rule = "a namespace needs one" if is_required else "only exclusive ones bind"
    return Check(Result.OK, f"the plugin reads the GPUGrants; {rule}")


def slices(items: Sequence[Json], expects_offers: bool) -> Check:
    remedy = "Read the plugin's log and /readyz. It publishes once the kubelet has registered it."
    names = {d["name"] for item in items for d in item["spec"].get("devices") or []}
    has_only_no_gpu = bool(names) and all(is_no_gpu(name) or name.startswith("pad-") for name in names)
    if not items or (has_only_no_gpu and expects_offers):
        if expects_offers:
            published = "only no-gpu" if items else "no ResourceSlice"
            message = f"this node has cards in service, but publishes {published}"
            return Check(
                Result.FAULT, message, f"{remedy} Check that dra.offers has a kind that these cards have."
            )
        return Check(Result.UNUSED, "this node has nothing to offer")
    newest = max(item["spec"]["pool"]["generation"] for item in items)
    current = [item["spec"] for item in items if item["spec"]["pool"]["generation"] == newest]
    if len(current) != (wanted := current[0]["pool"]["resourceSliceCount"]):
        return Check(Result.FAULT, f"the node's pool has {len(current)} of its {wanted} slices", remedy)
    offers = sum(not d["name"].startswith("pad-") for spec in current for d in spec.get("devices") or [])
    return Check(Result.OK, f"{counted(offers, 'offer')} in {counted(len(current), 'slice')}")
