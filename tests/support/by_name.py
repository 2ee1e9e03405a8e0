"""Manifests for the controller."""


def gpu_class(name, **spec):
    return {
        "apiVersion": "gpu.deckhouse.io/v1alpha1",
        "kind": "GPUClass",
        "metadata": {"name": name},
        "spec": spec,
    }


def asking(name="app", **amounts):
    limits = {f"gpu.deckhouse.io/{key.replace('_', '-')}": amount for key, amount in amounts.items()}
    return {"name": name, "image": "lab.local/workload:1", "resources": {"limits": limits}}


def pod_of(name, *containers, namespace="default", annotations=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "annotations": annotations or {}},
        "spec": {"terminationGracePeriodSeconds": 1, "containers": list(containers or [asking()]), **spec},
    }
