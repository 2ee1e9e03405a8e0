"""A process that calls the real pynvml on request: one JSON line in, one out. Handles travel as numbers."""

import ctypes
import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pynvml


def create_instance(device: Any, profile_id: int, start: int, size: int) -> Any:
    placement = pynvml.c_nvmlGpuInstancePlacement_t(start, size)
    return pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(device, profile_id, ctypes.byref(placement))


def listing(call: Callable[..., int], item: Any) -> Callable[[Any, int], Any]:
    def run(parent: Any, profile_id: int) -> Any:
        items, count = (item * 8)(), ctypes.c_uint(8)
        call(parent, profile_id, items, ctypes.byref(count))
        return items[: count.value]

    return run


def churn(device: Any, start: int, rounds: int) -> None:
    """Creates and destroys one 1g instance over and over."""
    for _ in range(rounds):
        gi = create_instance(device, 19, start, 1)
        pynvml.nvmlComputeInstanceDestroy(pynvml.nvmlGpuInstanceCreateComputeInstance(gi, 0))
        pynvml.nvmlGpuInstanceDestroy(gi)


def churn_in_threads(device: Any, rounds: int) -> None:
    with ThreadPoolExecutor(7) as pool:
        list(pool.map(lambda start: churn(device, start, rounds), range(7)))


def set_limits(device: Any, cgroup: str, soft: int, hard: int) -> None:
    pynvml.nvmlDeviceSetMemoryLimits_v1(
        device, pynvml.c_nvmlSetMemoryLimits_v1_t(cgroup.encode(), soft, hard)
    )


def get_limits(device: Any, cgroup: str) -> list[int]:
    limits = pynvml.c_nvmlGetMemoryLimits_v1_t(cgroup.encode())
    pynvml.nvmlDeviceGetMemoryLimits_v1(device, limits)
    return [limits.softLimit, limits.hardLimit]


def fields(device: Any, ids: list[int]) -> list[list[int]]:
    return [[each.nvmlReturn, each.value.uiVal] for each in pynvml.nvmlDeviceGetFieldValues(device, ids)]


CALLS: dict[str, Callable[..., Any]] = {
    "create_instance": create_instance,
    "churn_in_threads": churn_in_threads,
    "fields": fields,
    "set_limits": set_limits,
    "get_limits": get_limits,
    "placements": listing(
        pynvml.nvmlDeviceGetGpuInstancePossiblePlacements, pynvml.c_nvmlGpuInstancePlacement_t
    ),
    "instances": listing(pynvml.nvmlDeviceGetGpuInstances, pynvml.c_nvmlGpuInstance_t),
    "computes": listing(pynvml.nvmlGpuInstanceGetComputeInstances, pynvml.c_nvmlComputeInstance_t),
}


def plain(value: Any) -> Any:
    if isinstance(value, ctypes._Pointer):
        return {"handle": ctypes.cast(value, ctypes.c_void_p).value}
    if isinstance(value, ctypes.Structure):
        return {field[0]: getattr(value, field[0]) for field in value._fields_}
    return value.decode() if isinstance(value, bytes) else vars(value)


def main() -> None:
    pynvml.nvmlLib = ctypes.CDLL(sys.argv[1])
    for line in sys.stdin:
        name, arguments = json.loads(line, object_hook=lambda value: ctypes.c_void_p(value["handle"]))
        try:
            call = CALLS.get(name) or getattr(pynvml, f"nvml{name}")
            reply = {"result": call(*arguments)}
        except pynvml.NVMLError as error:
            reply = {"error": error.value}
        print(json.dumps(reply, default=plain), flush=True)


if __name__ == "__main__":
    main()
