"""Runs the driver's nvidia-smi, for what NVML has no public call."""

import subprocess
import sys

from partition.errors import HardwareError
from partition.nvidia.driver_files import DriverFiles

_DEADLINE_S = 15


def run(files: DriverFiles, failure: str, *arguments: str, with_persistenced: bool = False) -> str:
    program = files.program("nvidia-smi")
    if program is None:
        raise HardwareError(f"{failure}: the driver has no nvidia-smi")
    command = [str(files.root / program.lstrip("/")), *arguments]
    env = {"LD_PRELOAD": str(files.nvml())}  # the loader's path does not hold the host's driver
    socket = files.persistenced_socket() if with_persistenced else None
    if socket:
        wrapper = [sys.executable, "-P", "-m", "partition.nvidia.beside_persistenced"]
        command = [*wrapper, str(socket.parent), env["LD_PRELOAD"], *command]
    try:
        done = subprocess.run(
            command,
            env=None if socket else env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_DEADLINE_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HardwareError(f"{failure}: {error}") from None
    if done.returncode:
        raise HardwareError(f"{failure}: {' '.join(done.stdout.split())[:200]}")
    return done.stdout
