"""The search for a device's holders, on this machine's own kernel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from partition.vfio.kernel import holders
from tests.support.waiting import eventually

HOLD = """
import ctypes, sys, threading
device = open("/dev/full")
threading.Thread(target=sys.stdin.read).start()
print(flush=True)
if sys.argv[1] == "Z":
    ctypes.CDLL(None).pthread_exit(0)
"""


@pytest.mark.parametrize("state", ["S", "Z"])
def test_a_holder_is_found_even_if_its_main_thread_has_ended(state):
    command = [sys.executable, "-c", HOLD, state]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            eventually(lambda: f"State:\t{state}" in Path(f"/proc/{process.pid}/status").read_text())
            found = holders("/proc", {os.stat("/dev/full").st_rdev}, set())
            assert (process.pid in found, os.getpid() in found) == (True, False)
        finally:
            process.kill()
