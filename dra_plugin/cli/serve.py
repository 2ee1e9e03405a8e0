"""`gpu-dra serve`: wires the parts together and runs until it is told to stop."""

import argparse
import contextlib
import fcntl
import itertools
import logging
import os
import signal
import threading
from pathlib import Path

from dra_plugin import __version__
from dra_plugin.kube.api import Api, ApiError
from dra_plugin.kube.cluster import KubeCluster
from dra_plugin.kube.publisher import Publisher
from dra_plugin.kube.watch import follow_claims
from dra_plugin.kubelet.health_service import HealthService
from dra_plugin.kubelet.plugin import KubeletPlugin, SocketError, plugin_dir
from dra_plugin.model.faults import XidRules
from dra_plugin.model.terms import Policy
from dra_plugin.node.files import has_content, write_atomically
from dra_plugin.node.limit_server import serve_limits
from dra_plugin.node.service import Node, Settings
from dra_plugin.probes import serve_http
from dra_plugin.threads import Loops
from partition.host import Host
from partition.mps.client import SOCKET_NAME, Supervisor
from partition.nvidia.adapter import Nvidia
from partition.vfio.passthrough import Passthrough

log = logging.getLogger(__name__)

_DRAIN_S = 45.0  # as long as the kubelet waits for a call
_LOCK_RETRY_S = 0.2


def serve(options: argparse.Namespace) -> int:
    logging.basicConfig(level=options.log_level, format="%(asctime)s %(levelname)s %(message)s")
    os.umask(0o022)
    loops = Loops()
    for number in (signal.SIGTERM, signal.SIGINT):
        # In a thread: a handler that interrupts this one inside the event's lock would wait for ever.
        signal.signal(number, lambda *_: threading.Thread(target=loops.stopping.set).start())
    log.info("gpu-dra %s is starting on node %s", __version__, options.node_name)
    try:
        api = Api(options.kubeconfig or os.environ.get("KUBECONFIG"))
        if not options.kubelet_root.is_dir():
            raise SocketError(f"{options.kubelet_root} does not exist; is --kubelet-root right?")
        if _become_only_instance(plugin_dir(options.kubelet_root), loops.stopping):
            _run(options, api, loops)
    except (ApiError, SocketError, OSError) as error:
        log.error("Cannot serve: %s", error)
        return 1
    return 0


def _run(options: argparse.Namespace, api: Api, loops: Loops) -> None:
    name, state_dir = options.node_name, plugin_dir(options.kubelet_root)
    host = Host(options.host_root, str(options.driver_root), str(options.sys_root), str(options.proc_root))
    cdi_hook = _install_hook(options.cdi_hook, state_dir, "libraries are mounted at their SONAME paths")
    limit_hook = _install_hook(options.limit_hook, state_dir, "no hard memory limits are set")
    limit_socket = state_dir / "limit.sock"
    nvidia = Nvidia(host, cdi_hook, has_limit_hook=limit_hook is not None)
    policy = Policy(
        options.offers,
        options.pin_layout,
        options.allow_cross_namespace_sharing,
        options.allow_burst,
        options.vfio,
        options.vfio_namespaces,
        options.evict_on_failure,
    )
    cluster = KubeCluster(api, name, policy)
    publisher = Publisher(api, name, cluster)
    settings = Settings(
        name,
        state_dir,
        options.cdi_dir,
        options.poll_interval,
        options.release_grace,
        (limit_hook, str(limit_socket)) if limit_hook else (),
        XidRules(options.fatal_xids, options.harmless_xids),
    )

    def changed() -> None:
        publisher.wake()
        health.wake()

    passthrough = Passthrough(host, options.vfio_allow_virtual_machines)
    node = Node(settings, host, [nvidia], cluster, Supervisor(state_dir / SOCKET_NAME), passthrough, changed)
    health = HealthService(node.health)
    plugin = KubeletPlugin(options.kubelet_root, node, health, publisher.wake)

    def alive() -> tuple[bool, str]:
        faults = [f"the {thread} thread crashed" for thread in loops.crashed]
        faults += (f"{path} is gone" for path in plugin.missing_sockets())
        return not faults, "; ".join(faults) or "ok"

    def ready() -> tuple[bool, str]:
        if not plugin.registered:
            return False, "not registered with the kubelet"
        if not publisher.has_published:
            return False, "the slices are not published yet"
        if not node.kept_house.is_set():
            return False, "the CDI specs are not rewritten yet"
        return True, node.summary()

    try:
        node.start(loops)
        # A pod scheduled before the kubelet knows us would fail its prepare and lose a minute.
        publisher.start(
            loops, lambda terms: node.offers(terms) if plugin.registered else None, node.offers_published
        )
        admission = node.parts.admission
        loops.start(
            "claim watch", lambda: follow_claims(api, admission.reset, admission.update, loops.stopping)
        )
        loops.start("verdicts", lambda: node.verdicts.run(loops.stopping))
        plugin.start()
        serve_limits(limit_socket, node.parts.inventory)
        try:
            serve_http(options.http_address, {"/healthz": alive, "/readyz": ready})
        except OSError as error:
            raise SocketError(f"cannot listen on --http-address: {error}") from None
        loops.stopping.wait()
        log.info("Stopping; prepared devices and published slices stay as they are")
    finally:
        loops.stopping.set()
        plugin.stop(_DRAIN_S)
        nvidia.close()


def _become_only_instance(state_dir: Path, stopping: threading.Event) -> bool:
    """Two plugins with a ledger each would hand one card out twice. False if told to stop while waiting.

    The lock is never let go: the kernel frees it when the process ends, after its last write.
    """
    state_dir.mkdir(parents=True, exist_ok=True)
    path = state_dir / "active.lock"
    lock = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    for attempt in itertools.count():
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if not attempt:
            log.warning("Another gpu-dra holds %s; waiting for it to stop", path)
        if stopping.wait(_LOCK_RETRY_S):
            break
    return False


def _install_hook(source: Path, state_dir: Path, otherwise: str) -> str | None:
    """The runtime runs hooks on the host, where the image's files are out of reach."""
    if not source.is_file():
        log.warning("There is no hook at %s, so %s", source, otherwise)
        return None
    target, program = state_dir / source.name, source.read_bytes()
    if not has_content(target, program):
        write_atomically(target, program, 0o755, durable=True)
    return str(target)
