from dra_plugin.model.claims import ClaimRef

DRIVER = "gpu.deckhouse.io"
CARD = "gpu-0000-3b-00-0"
POOL = "node-1"


def result(device, request="gpu", **more):
    return {"driver": DRIVER, "pool": POOL, "device": device, "request": request, **more}


def parameters(kind, **fields):
    return {"apiVersion": "resource.gpu.deckhouse.io/v1alpha1", "kind": kind, **fields}


def config(kind, requests=(), source="FromClaim", **fields):
    opaque = {"driver": DRIVER, "parameters": parameters(kind, **fields)}
    return {"source": source, "requests": list(requests), "opaque": opaque}


def allocated(name, *results, configs=()):
    """A reference and its claim. A result can be just a device's name."""
    results = [result(r) if isinstance(r, str) else r for r in results]
    ref = ClaimRef("team", name, f"uid-{name}")
    metadata = {"namespace": ref.namespace, "name": name, "uid": ref.uid}
    return ref, {
        "metadata": metadata,
        "status": {"allocation": {"devices": {"results": results, "config": list(configs)}}},
    }
