"""A device plugin for nvidia.com/gpu. It runs in a pod of the lab, and keeps NVML open as NVIDIA's does.

Every field that it needs of the kubelet's API v1beta1 is a string or a message, so it encodes them itself.
"""

import ctypes
import platform
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pynvml

SOCKETS = "unix:///var/lib/kubelet/device-plugins"
ENDPOINT = "lab-gpu.sock"


def field(number, value):
    data = value.encode() if isinstance(value, str) else value
    head, size = [number << 3 | 2], len(data)
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + data


def repeated(message):
    """The values of a message whose only field is number 1."""
    rest = iter(message)
    for tag in rest:
        assert tag == 1 << 3 | 2, f"unknown tag {tag}"
        size = 0
        for shift, byte in enumerate(rest):
            size |= (byte & 127) << 7 * shift
            if byte < 128:
                break
        yield bytes(next(rest) for _ in range(size))


def find_cards():
    """Minor numbers by UUID."""
    pynvml.nvmlLib = ctypes.CDLL(f"/.gpu-sim/usr/lib/{platform.machine()}-linux-gnu/libnvidia-ml.so.1")
    pynvml.nvmlInit()
    cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    return {pynvml.nvmlDeviceGetUUID(card): pynvml.nvmlDeviceGetMinorNumber(card) for card in cards}


def service(minors, driver_root):
    def list_and_watch(_, context):
        # ListAndWatchResponse {devices = 1 {ID = 1, health = 2}}
        yield b"".join(field(1, field(1, uuid) + field(2, "Healthy")) for uuid in minors)
        ended = threading.Event()
        if context.add_callback(ended.set):
            ended.wait()

    def edits(uuids):
        # ContainerAllocateResponse {envs = 1, devices = 3 {container path = 1, host path = 2, access = 3}}
        nodes = ["/dev/nvidiactl", *(f"/dev/nvidia{minors[uuid]}" for uuid in uuids)]
        specs = (field(1, node) + field(2, driver_root + node) + field(3, "rw") for node in nodes)
        variable = field(1, "NVIDIA_VISIBLE_DEVICES") + field(2, ",".join(uuids))
        return field(1, variable) + b"".join(field(3, spec) for spec in specs)

    def allocate(request, _):
        # AllocateRequest {container_requests = 1 {devices_ids = 1}}, answered by {container_responses = 1}
        return b"".join(field(1, edits([*map(bytes.decode, repeated(each))])) for each in repeated(request))

    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    return grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)


def main(driver_root):
    server = grpc.server(ThreadPoolExecutor(4), [service(find_cards(), driver_root)])
    server.add_insecure_port(f"{SOCKETS}/{ENDPOINT}")
    server.start()
    signal.signal(signal.SIGTERM, lambda *_: server.stop(0))
    with grpc.insecure_channel(f"{SOCKETS}/kubelet.sock") as kubelet:
        # RegisterRequest {version = 1, endpoint = 2, resource_name = 3}
        request = field(1, "v1beta1") + field(2, ENDPOINT) + field(3, "nvidia.com/gpu")
        kubelet.unary_unary("/v1beta1.Registration/Register")(request, timeout=30, wait_for_ready=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main(sys.argv[1])
