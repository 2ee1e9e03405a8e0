"""The controller's Deployment."""

from hack.cluster import api, hardware
from hack.cluster.pods import CONTROLLER, NAMESPACE
from hack.cluster.steps import wait_for

_DEPLOYMENT = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/gpu-dra-controller"
_ENDPOINTS = f"/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices"
GPU_CLASSES = "/apis/gpu.deckhouse.io/v1alpha1/gpuclasses"


def wait_until_called() -> bool:
    """Until the API server can call every replica. False if there is none."""
    replicas = api.get(_DEPLOYMENT).get("spec", {}).get("replicas", 0)

    def is_called() -> bool:
        endpoints = (each for item in api.items(_ENDPOINTS) for each in item.get("endpoints") or [])
        return bool(sum(each["conditions"]["ready"] for each in endpoints) == replicas)

    wait_for("the controller to be ready", is_called, CONTROLLER.diagnosis)
    return bool(replicas)


def wait_until_ready() -> None:
    if not wait_until_called():
        return
    with hardware.simulator() as simulator:
        cards = sum(card["driver"] == "nvidia" for card in simulator.report()["cards"])

    def has_cards() -> bool:
        own = api.items(f"{GPU_CLASSES}?labelSelector=app.kubernetes.io/name=gpu-dra")
        return all(item.get("status", {}).get("cards", -1) >= cards for item in own)

    wait_for("the chart's GPUClass to have the cards", has_cards, CONTROLLER.diagnosis)
