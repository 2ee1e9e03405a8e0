"""Checks that the container runtime reads our CDI specs, from its command line and its files."""

import fnmatch
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dra_plugin.commands.doctor.check import Check, Result
from partition.host import Host, read_text, resolve_within

_NAMES = {"containerd": "containerd", "cri-o": "crio"}  # the Node's name for it, and its process's
_DEFAULT_DIRS = ["/etc/cdi", "/var/run/cdi"]
_CRI_1 = "io.containerd.grpc.v1.cri"
_CRI_2 = "io.containerd.cri.v1.runtime"
_CONTAINERD_CONFIG = "/etc/containerd/config.toml"
# These start a containerd whose command line may not show its file.
_RANCHER_CONFIGS = [f"/var/lib/rancher/{name}/agent/etc/containerd/config.toml" for name in ("k3s", "rke2")]


@dataclass
class _Settings:
    files: list[str] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    section: str = ""
    serves_kubelet: bool = True
    cdi_by_default: bool | None = True


def cdi(host: Host, cdi_dir: str, runtime: str) -> Check:
    """`runtime` is the Node's, such as containerd://1.7.24; empty if that cannot be read."""
    kind, _, version = runtime.partition("://")
    by_hand = f"Check by hand that it has CDI on, and reads {cdi_dir}."
    if kind and kind not in _NAMES:
        return Check(Result.UNKNOWN, f"doctor does not know the runtime {runtime}", by_hand)
    numbers = tuple(map(int, re.findall(r"[0-9]+", version)[:2]))
    if kind == "containerd" and numbers and numbers < (1, 7):
        return Check(Result.FAULT, f"containerd {version} has no CDI", "Upgrade it to 1.7 or later.")
    checks = set()
    for name, arguments, started in _processes(host, [_NAMES[kind]] if kind else list(_NAMES.values())):
        try:
            settings = (
                _crio(host, arguments) if name == "crio" else _containerd(host, arguments, numbers, version)
            )
        except (OSError, ValueError) as error:
            return Check(Result.UNKNOWN, f"the configuration of {name} cannot be read: {error}", by_hand)
        if settings.serves_kubelet:
            checks.add(_judge(host, name, settings, cdi_dir, started))
    if len(checks) != 1:
        seen = (
            "several runtimes run, with different settings"
            if checks
            else "no containerd or CRI-O is seen to run"
        )
        return Check(Result.UNKNOWN, seen, by_hand)
    return checks.pop()


def _judge(host: Host, name: str, settings: _Settings, cdi_dir: str, started: float | None) -> Check:
    where = f"under [{settings.section}] in {settings.files[-1] if settings.files else 'its configuration'}"
    details = (f"read: {', '.join(settings.files) or 'no file, so the defaults hold'}",)
    is_on = settings.values.get("enable_cdi", settings.cdi_by_default)
    if is_on is None:
        message = "enable_cdi is not set, and its default depends on containerd's version, which the Node has"
        return Check(Result.UNKNOWN, message, "Let doctor read the Node.", details)
    if not is_on:
        return Check(
            Result.FAULT, f"CDI is off in {name}", f"Set enable_cdi = true {where}, and restart it.", details
        )
    folders = settings.values.get("cdi_spec_dirs", _DEFAULT_DIRS)
    if resolve_within(host.root, cdi_dir) not in (resolve_within(host.root, folder) for folder in folders):
        message = f"{name} reads CDI specs from {', '.join(folders) or 'nowhere'}, not from {cdi_dir}"
        remedy = f"Set host.cdiDir to one of those, or add it to cdi_spec_dirs {where}."
        return Check(Result.FAULT, message, remedy, details)
    # The start is known only to the second.
    if started and (newer := [f for f in settings.files if host.local(f).stat().st_mtime > started + 2]):
        message = f"CDI is on in the files of {name}, but {newer[0]} has changed since it started"
        return Check(Result.WARNING, message, "Restart it, if the change was to CDI.")
    return Check(Result.OK, f"{name} has CDI on, and reads {cdi_dir}")


def _containerd(host: Host, arguments: Sequence[str], numbers: tuple[int, ...], version: str) -> _Settings:
    usual = [*(_RANCHER_CONFIGS if "k3s" in version else ()), _CONTAINERD_CONFIG]
    top = _flag(arguments, "config", "c") or next((p for p in usual if host.local(p).exists()), None)
    documents = dict(_with_imports(host, top)) if top else {}
    is_new = numbers >= (2,) or any(document.get("version", 1) >= 3 for document in documents.values())
    settings = _Settings(list(documents), cdi_by_default=is_new if is_new or numbers else None)
    settings.section = f'plugins."{_CRI_1}"'
    for document in documents.values():
        if {"cri", _CRI_1} & set(document.get("disabled_plugins", ())):
            settings.serves_kubelet = False  # Docker's
        name = {1: "cri", 2: _CRI_1}.get(document.get("version", 1), _CRI_2)
        plugins = document.get("plugins", {})
        if name == "cri" and name not in plugins:  # an import need not repeat the version
            name = _CRI_2 if _CRI_2 in plugins else _CRI_1
        if name in plugins:
            # In 1.7 an import's section replaces the whole of an earlier one.
            settings.values = (settings.values if is_new else {}) | plugins[name]
            settings.section = f'plugins."{name}"'
            last = next(path for path, other in documents.items() if other is document)
            settings.files = [*(path for path in settings.files if path != last), last]
    return settings


def _with_imports(host: Host, top: str) -> Iterator[tuple[str, dict[str, Any]]]:
    pending = [top]
    for path in pending:
        document = _toml(host, path)
        yield path, document
        for pattern in document.get("imports", ()):
            full = os.path.normpath(os.path.join(os.path.dirname(path), pattern))
            pending += [
                found for found in (_glob(host, full) if "*" in full else [full]) if found not in pending
            ]


def _crio(host: Host, arguments: Sequence[str]) -> _Settings:
    top = _flag(arguments, "config", "c") or "/etc/crio/crio.conf"
    folder = _flag(arguments, "config-dir", "d") or "/etc/crio/crio.conf.d"
    files = [path for path in (top, *_glob(host, f"{folder}/*")) if host.local(path).is_file()]
    settings = _Settings(files, section="crio.runtime")
    for path in files:
        settings.values |= _toml(host, path).get("crio", {}).get("runtime", {})
    if folders := _flags(arguments, "cdi-spec-dirs"):
        settings.values["cdi_spec_dirs"] = ",".join(folders).split(",")
    return settings


def _processes(host: Host, names: Sequence[str]) -> Iterator[tuple[str, list[str], float | None]]:
    """Each one's name, arguments and start. Those inside containers are left out."""
    for proc in dict.fromkeys((host.proc, host.local("/proc"))):
        for folder in proc.glob("[0-9]*"):
            name = read_text(folder / "comm")
            if name in names and not re.search(r"NSpid:\s+\d+[ \t]+\d", read_text(folder / "status") or ""):
                yield name or "", (read_text(folder / "cmdline") or "").split("\0"), _started(folder)


def _started(process: Path) -> float | None:
    boot = re.search(r"^btime (\d+)", read_text(process.parent / "stat") or "", re.MULTILINE)
    fields = (read_text(process / "stat") or "").rpartition(")")[2].split()
    return int(boot[1]) + int(fields[19]) / os.sysconf("SC_CLK_TCK") if boot and len(fields) > 19 else None


def _flags(arguments: Sequence[str], *names: str) -> list[str]:
    values = []
    for word, following in zip(arguments, [*arguments[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        if name.startswith("-") and name.lstrip("-") in names:
            values.append(value if equals else following)
    return values


def _flag(arguments: Sequence[str], *names: str) -> str | None:
    return next(reversed(_flags(arguments, *names)), None)


def _glob(host: Host, pattern: str) -> list[str]:
    folder, name = os.path.split(pattern)
    if "*" in folder:
        return [path for each in _glob(host, folder) for path in _glob(host, f"{each}/{name}")]
    names = os.listdir(host.local(folder)) if host.local(folder).is_dir() else []
    return [f"{folder}/{found}" for found in sorted(fnmatch.filter(names, name))]


def _toml(host: Host, path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(host.local(path).read_text())
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
