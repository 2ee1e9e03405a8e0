"""What a container needs beyond the device when its holding is shared or limited."""

from dataclasses import replace

from dra_plugin.model.holdings import Enforcement, Holding, enforcement
from dra_plugin.model.names import Strategy
from dra_plugin.node.records import ClaimRecord
from partition.cards import Card, Placement
from partition.mps.client import Daemon
from partition.vendor import Edits, Mount

_PIPE_DIR = "/tmp/nvidia-mps"  # CUDA's default, so the daemon is found even with the variable unset


def share_edits(
    record: ClaimRecord,
    holding: Holding,
    card: Card,
    placement: Placement,
    daemon: Daemon | None,
    limit_hook: tuple[str, ...],
) -> Edits:
    edits = _mps_edits(record, holding, daemon) if daemon and holding.strategy is Strategy.MPS else Edits()
    limit = _memory_limit_mib(record, holding.placement_name)
    if limit and enforcement(card, placement, holding.strategy) is Enforcement.HARD:
        reserved = sum(h.usage.memory_mib for h in record.holdings if h.device == holding.device and h.usage)
        limit = min(limit, placement.memory_mib)
        # As arguments: a pod can set any variable itself.
        hook = (*limit_hook, card.address, str(min(reserved, limit) << 20), str(limit << 20))
        edits = replace(edits, host_hooks=(hook,))
    return edits


def _mps_edits(record: ClaimRecord, holding: Holding, daemon: Daemon) -> Edits:
    env = [f"CUDA_MPS_PIPE_DIRECTORY={_PIPE_DIR}"]
    # One value serves all of a process's devices.
    same_request = (h for h in record.holdings if h.request == holding.request and h.usage)
    if threads := [h.usage.thread_percent for h in same_request if h.usage and h.usage.thread_percent]:
        env.append(f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={min(threads)}")
    # By the daemon's ordinals: limits given by UUID have been seen to be ignored.
    limits = enumerate(_memory_limit_mib(record, placement) for placement in record.holder.mps_set)
    if memory := [f"{ordinal}={limit}M" for ordinal, limit in limits if limit]:
        env.append(f"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT={','.join(memory)}")
    mounts = (
        Mount(daemon.pipe_dir, _PIPE_DIR, writable=True),
        Mount(daemon.shm_dir, "/dev/shm", writable=True),
    )
    return Edits(env=tuple(env), mounts=mounts)


def _memory_limit_mib(record: ClaimRecord, placement_name: str) -> int:
    """Two shares of one placement in a claim add up. 0 for no limit."""
    usages = (h.usage for h in record.holdings if h.placement_name == placement_name and h.usage)
    return sum(usage.memory_limit_mib or 0 for usage in usages)
