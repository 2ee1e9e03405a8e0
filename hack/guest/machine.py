"""Starts and ends QEMU, and talks to it and to the agent in the guest."""

import json
import pickle
import platform
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from hack.cluster.errors import LabError, tail
from hack.cluster.linux import die_with_parent
from hack.guest import agent, initramfs, kernel

T = TypeVar("T")

QEMU = "qemu-system-x86_64"
_TIMEOUT = 120  # for the boot and for each call; only a hang comes near it
_KERNEL_OPTIONS = (
    *("console=ttyS0", "quiet", "intel_iommu=on", "panic=-1", "oops=panic"),
    # The timer check can fail on a busy host; the others only cost time under emulation.
    *("no_timer_check", "mitigations=off", "cryptomgr.notests"),
)


class Guest:
    def __init__(self, qemu: subprocess.Popen[bytes], log: Path, calls: socket.socket, qmp: socket.socket):
        self._qemu, self._log = qemu, log
        self._calls, self._answers = calls, calls.makefile("rb")
        self._qmp, self._replies = qmp, qmp.makefile("rb")
        with self._talking("its boot"):
            self._replies.readline()  # the greeting
            pickle.load(self._answers)
        self.qmp("qmp_capabilities")

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Runs a function of an importable module in the guest's one Python process."""
        request = pickle.dumps((function, arguments))
        with self._talking(repr(function)):
            self._calls.sendall(pickle.dumps(request))
            answer = pickle.load(self._answers)
        result: T
        result, error = pickle.loads(answer)
        if error:
            raise error
        return result

    def qmp(self, command: str, **arguments: object) -> Any:
        """Runs a command of QEMU's machine protocol, such as `device_add`."""
        with self._talking(command):
            self._qmp.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
            while "event" in (reply := json.loads(self._replies.readline())):
                pass
        if "error" in reply:
            raise LabError(f"QEMU refused {command}: {reply['error']['desc']}")
        return reply["return"]

    @contextmanager
    def _talking(self, about: str) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
            # A late answer would be taken for that of the next call.
            self._qemu.kill()
            console = tail(self._log.read_text(errors="replace"), 60)
            raise LabError(
                f"the guest hung or ended in {about} ({error!r}). Its console:\n{console}"
            ) from None


@contextmanager
def boot(devices: Sequence[str]) -> Iterator[Guest]:
    """Each device is a value for QEMU's `-device`. Slots from 0x1d up are taken."""
    if platform.machine() != "x86_64":
        raise LabError("the guest runs this machine's programs, and only x86-64 is provided for")
    linux = kernel.fetch()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpu-dra-guest-")))
        (folder / "initramfs").write_bytes(initramfs.build(linux))
        log = folder / "console.log"
        (calls, their_calls), (qmp, their_qmp) = socket.socketpair(), socket.socketpair()
        for ours in (calls, qmp):
            stack.enter_context(ours).settimeout(_TIMEOUT)
        with their_calls, their_qmp, log.open("wb") as console:
            sockets = (their_calls.fileno(), their_qmp.fileno())
            qemu = subprocess.Popen(
                _command(linux.image, folder / "initramfs", devices, *sockets),
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=sockets,
                preexec_fn=die_with_parent,  # noqa: PLW1509 (one system call, which takes no lock)
            )
        stack.callback(qemu.wait)
        stack.callback(qemu.kill)
        yield Guest(qemu, log, calls, qmp)


def _command(image: Path, initrd: Path, devices: Sequence[str], calls: int, qmp: int) -> list[str]:
    return [
        *(QEMU, "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"),
        # Always emulated, so that every machine runs the same guest. Some Pythons need x86-64-v2.
        *("-machine", "q35,kernel-irqchip=split", "-accel", "tcg", "-cpu", "Nehalem", "-m", "768"),
        *("-kernel", str(image), "-initrd", str(initrd), "-append", " ".join(_KERNEL_OPTIONS)),
        *("-serial", "stdio"),
        *("-device", "intel-iommu,intremap=on"),  # before the devices that it is to cover
        *("-fsdev", "local,id=host,path=/,readonly=on,security_model=none,multidevs=remap"),
        *("-device", "virtio-9p-pci,fsdev=host,mount_tag=host,addr=1d.0"),
        *("-chardev", f"socket,id=calls,fd={calls}", "-device", "virtio-serial-pci,addr=1e.0"),
        *("-device", f"virtserialport,chardev=calls,name={agent.PORT}"),
        *("-chardev", f"socket,id=qmp,fd={qmp}", "-mon", "chardev=qmp,mode=control"),
        *(word for device in devices for word in ("-device", device)),
    ]
