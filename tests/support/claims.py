import itertools

from dra_plugin.model.claims import ClaimRef

DRIVER = "gpu.deckhouse.io"
CARD = "gpu-0000-3b-00-0"
POOL = "node-1"
_serials = itertools.count(1)


def result(device, request="gpu", **more):
    return {"driver": DRIVER, "pool": POOL, "device": device, "request": request, **more}


def share(device, percent=100, memory="0", request="gpu", **more):
    consumed = {"sharePercent": str(percent), "gpu.deckhouse.io/memory": memory}
    conditions = {"bindingConditions": ["Ready"], "bindingFailureConditions": ["BindingFailed"]}
    return result(
        device, request, shareID=f"share-{next(_serials)}", consumedCapacity=consumed, **conditions, **more
    )


def parameters(kind, **fields):
    return {"apiVersion": "resource.gpu.deckhouse.io/v1alpha1", "kind": kind, **fields}


def config(kind, requests=(), source="FromClaim", **fields):
    opaque = {"driver": DRIVER, "parameters": parameters(kind, **fields)}
    return {"source": source, "requests": list(requests), "opaque": opaque}


def allocated(name, *results, configs=(), namespace="team"):
    """A reference and its claim. A result can be just a device's name."""
    results = [result(r) if isinstance(r, str) else r for r in results]
    ref = ClaimRef(namespace, name, f"uid-{name}")
    metadata = {
        "namespace": ref.namespace,
        "name": name,
        "uid": ref.uid,
        "resourceVersion": str(next(_serials)),
    }
    return ref, {
        "metadata": metadata,
        "status": {"allocation": {"devices": {"results": results, "config": list(configs)}}},
    }
