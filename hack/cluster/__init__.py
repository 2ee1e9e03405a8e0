"""The lab: a real one-node cluster in its own namespaces, driven by `hack/lab`.

The functions here are for tests, and work from outside the namespaces.
"""

from pathlib import Path

from hack.cluster import layout, namespaces


def sim_root() -> Path:
    """The running lab's simulator directory, for `hack.sim.Simulator`."""
    return layout.SIM


def kubeconfig() -> Path:
    """The administrator's credentials. The server that they name answers only under `hack/lab exec`."""
    return layout.kubeconfig("admin")


def first_process() -> Path:
    """The /proc folder of the node's first process. Below its `root` are the node's files and processes."""
    return Path(f"/proc/{namespaces.first_pid()}")


def unexpected_exits() -> dict[str, int]:
    """The exit status of each component that has ended by itself since `up`. None is ever restarted."""
    files = {name: layout.exit_file(name) for name in layout.COMPONENTS}
    return {name: int(file.read_text() or -1) for name, file in files.items() if file.exists()}
