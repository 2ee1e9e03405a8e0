"""The host, as every command's flags describe it."""

import argparse
from pathlib import Path

from dra_plugin.model.names import DRIVER
from partition.host import Host


def host_of(options: argparse.Namespace) -> Host:
    return Host(options.host_root, str(options.driver_root), str(options.sys_root), str(options.proc_root))


def plugin_dir(kubelet_root: Path) -> Path:
    return kubelet_root / "plugins" / DRIVER
