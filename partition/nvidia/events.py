"""Health through pynvml. Runs in the worker.

Each card has an event set of its own, because a wait on a set with a lost card fails without naming it.
Events queue in the set, so nothing needs to wait on it.
"""

import contextlib
from typing import Any

import pynvml

from partition.health import Event, Health
from partition.nvidia.mig import optional

_MEMORY_ERRORS = (
    pynvml.nvmlEventTypeDoubleBitEccError
    | pynvml.nvmlEventTypeDramRetirementFailure
    | pynvml.nvmlEventTypeFatalPoisonError
)
_NO_INSTANCE = 0xFFFFFFFF
_MAX_AT_ONCE = 1000  # a workload can raise its own Xids without end
# Action 5 concerns an IMEX domain, not this card.
_REMEDIES = {
    1: "a reset",
    2: "a reboot of the node",
    3: "a drain of its peer traffic",
    4: "a drain and a reset",
    6: "a bus reset",
    7: "a reboot of the node",
}

_sets: dict[str, Any] = {}  # a thread takes a set out while it reads it
_kept: dict[str, list[Event]] = {}  # from a set that has been given up
_peeked: dict[str, list[Event]] = {}


def health(address: str, device: Any) -> Health:
    """Events are registered before the state is read, so that no fault falls between the two."""
    was_heard = is_listening(address)
    watch(address, device)
    remedy, odometer = _remedy(device), optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, device)
    memory_errors, events = _memory_errors(device), take(address)
    if events:  # counted again, so that an error and the Xid that says where it was come together
        _kept[address] = list(events)
        memory_errors = _memory_errors(device)
        del _kept[address]
    return Health(events, None, was_heard, remedy, memory_errors, odometer)


def is_listening(address: str) -> bool:
    return address in _sets and address not in _kept


def is_unchanged(address: str, device: Any, before: Health) -> bool:
    """Events that it finds stay queued."""
    if events := take(address):
        _peeked[address] = list(events)
    odometer = optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, device)
    now = (_remedy(device), _memory_errors(device), (odometer or 0) >= (before.odometer or 0))
    return not events and is_listening(address) and now == (before.remedy, before.memory_errors, True)


def watch(address: str, device: Any) -> None:
    if address in _sets:
        return
    # One unsupported bit would register nothing.
    supported = optional(pynvml.nvmlDeviceGetSupportedEventTypes, device) or 0
    if wanted := supported & (pynvml.nvmlEventTypeXidCriticalError | _MEMORY_ERRORS):
        if (event_set := optional(pynvml.nvmlEventSetCreate)) is None:
            return
        try:
            pynvml.nvmlDeviceRegisterEvents(device, wanted, event_set)
            _sets[address] = event_set
        except pynvml.NVMLError:
            _free(event_set)  # tried again at the next reading


def unwatch(address: str) -> None:
    """Before what may reset the card, and its registration with it."""
    _kept[address] = list(take(address))
    if event_set := _sets.pop(address, None):
        _free(event_set)


def take(address: str) -> tuple[Event, ...]:
    events = _kept.pop(address, []) + _peeked.pop(address, [])
    if event_set := _sets.pop(address, None):
        try:
            while len(events) < _MAX_AT_ONCE:
                events.append(_event(pynvml.nvmlEventSetWait_v2(event_set, 0)))
        except pynvml.NVMLError_Timeout:
            pass
        except pynvml.NVMLError:
            _free(event_set)
            return tuple(events)
        _sets[address] = event_set
    return tuple(events)


def take_all() -> dict[str, tuple[Event, ...]]:
    return {address: take(address) for address in {*_sets, *_kept, *_peeked}}


def _event(data: Any) -> Event:
    return Event(
        xid=data.eventData if data.eventType == pynvml.nvmlEventTypeXidCriticalError else None,
        instance_id=None if data.gpuInstanceId == _NO_INSTANCE else data.gpuInstanceId,
    )


def _remedy(device: Any) -> str | None:
    values = optional(pynvml.nvmlDeviceGetFieldValues, device, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if values is None or values[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return _REMEDIES.get(values[0].value.uiVal, "")


def _memory_errors(device: Any) -> int | None:
    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    count: int | None = optional(pynvml.nvmlDeviceGetTotalEccErrors, device, *uncorrected)
    return count


def _free(event_set: Any) -> None:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlEventSetFree(event_set)
