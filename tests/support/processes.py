"""What the product's processes on the lab's node use, read from the machine's /proc."""

import contextlib
import os
import re
from pathlib import Path

_MARKS = {"plugin": b"gpu-dra\0serve", "worker": b"worker_child", "supervisor": b"gpu-dra\0mps-supervisor"}


def product_processes(lab):
    """Their folders in /proc, by role."""
    node, found = lab.exec("readlink", "/proc/self/ns/pid").strip(), {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            line = (folder / "cmdline").read_bytes()
            role = next((role for role, mark in _MARKS.items() if mark in line), None)
            if role and _descends_from(folder, node):
                found[role] = folder
    return found


def _descends_from(folder, namespace):
    while folder.name != "0":
        if os.readlink(folder / "ns/pid") == namespace:
            return True
        folder = folder.with_name(_stat(folder)[1])
    return False


def _stat(folder):
    return (folder / "stat").read_text().rpartition(")")[2].split()


def memory_mib(folder, kind):
    """`kind` is Rss or Pss."""
    return round(
        int(re.search(rf"^{kind}:\s+(\d+)", (folder / "smaps_rollup").read_text(), re.M)[1]) / 1024, 1
    )


def peak_mib(folder):
    return round(int(re.search(r"VmHWM:\s+(\d+)", (folder / "status").read_text())[1]) / 1024, 1)


def cpu_seconds(folder):
    """Of all threads, with those that have ended."""
    return sum(map(int, _stat(folder)[11:13])) / os.sysconf("SC_CLK_TCK")


def seconds_since_boot(folder):
    """When it started."""
    return int(_stat(folder)[19]) / os.sysconf("SC_CLK_TCK")
