import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

from hack.cluster import cgroups
from tests.support.limit_hook import limit_hook
from tests.support.waiting import eventually

# A relative path, because a test's directory can be too long for a socket's address.
SOCKET = "plugin.sock"
ARGUMENTS = (SOCKET, "0000:3b:00.0", "1024", "18446744073709551615")
CGROUPS = {
    7: "1:name=systemd:/other/0::/x\n10:cpu:/other\n0::/pods/a b.scope\n",
    8: "0::/victim\n",
    9: "1:cpu:/pods/a\n0::/\n",
    10: "1:cpu:/pods/a\n",
}
STATE = '{"pid": 7}'


def request_for(cgroup):
    return f"1 0000:3b:00.0 1024 18446744073709551615 {cgroup}\n".encode()


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """The hook as it is shipped."""
    return limit_hook(tmp_path_factory.mktemp("hook"))


@pytest.fixture(scope="module")
def proc(tmp_path_factory):
    root = tmp_path_factory.mktemp("proc")
    for pid, text in CGROUPS.items():
        (root / str(pid)).mkdir()
        (root / str(pid) / "cgroup").write_text(text)
    return root


@pytest.fixture(scope="module")
def patient(tmp_path_factory, proc):
    return limit_hook(tmp_path_factory.mktemp("hook"), PROC=str(proc))


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, proc):
    return limit_hook(tmp_path_factory.mktemp("hook"), PROC=str(proc), CONNECT_MS=1, ANSWER_MS=20)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Not bound until a test calls `listen`."""
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as server:
        server.settimeout(10)
        yield server


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(program, state=STATE, arguments=ARGUMENTS):
            (tmp_path / "state").write_text(state)
            with (tmp_path / "state").open() as stdin:
                hook = subprocess.Popen(
                    [program, *arguments], stdin=stdin, stderr=subprocess.PIPE, cwd=tmp_path, env={}
                )
            stack.enter_context(hook)
            stack.callback(hook.kill)
            return hook

        yield start


def listen(plugin, backlog=1):
    plugin.bind(SOCKET)
    plugin.listen(backlog)


def answer(plugin, line=b"ok\n"):
    """Returns the request."""
    connection, _ = plugin.accept()
    with connection, connection.makefile("rb") as lines:
        request = lines.readline()
        connection.sendall(line)
    return request


def assert_succeeds(hook):
    assert (hook.communicate()[1], hook.returncode) == (b"", 0)


def assert_fails(hook, reason):
    assert reason in hook.communicate()[1].decode()
    assert hook.returncode == 1


FAKES = {"pid": "8", "quote": '"},"pid":8,"x":{"', "backslash": "\\", '\\","pid': "}]\0\né"}
STATES = {
    "plain": json.dumps({"ociVersion": "1.2.0", "id": "a", "status": "creating", "pid": 7, "bundle": "/b"}),
    "fakes before": json.dumps({"annotations": FAKES, "pid": 7}),
    "fakes after": json.dumps({"pid": 7, "annotations": FAKES}, indent="\t") + "\n",
    "nested": json.dumps({"a": {"pid": 8}, "b": [{"pid": 8}, [], {}, None, True, False, -1e99], "pid": 7}),
    "like the key": json.dumps({"id": "pid", "pids": 8, 'pid"': 8, '"pid': 8, "pid": 7}),
    "large": json.dumps({"annotations": {"a": "x" * 2**20}, "pid": 7}),
}


@pytest.mark.parametrize("name", STATES)
def test_the_cgroup_of_the_top_level_pid_is_sent(patient, plugin, start, name):
    listen(plugin)
    hook = start(patient, STATES[name])
    assert answer(plugin) == request_for("/pods/a b.scope")
    assert_succeeds(hook)


BAD_STATES = {
    "empty": ("", "not a JSON object"),
    "array": ('[{"pid": 7}]', "not a JSON object"),
    "cut short": ('{"pid": 7', "not a JSON object"),
    "cut in an escape": ('{"pid": 7, "a": "\\', "not a JSON object"),
    "wrong bracket": ('{"a": [1}, "pid": 7}', "not a JSON object"),
    "more after the end": ('{"pid": 7}\0{}', "not a JSON object"),
    "fraction": ('{"pid": 7.5}', "not a JSON object"),
    "only a fake": ('{"annotations": {"pid": 8}}', "has no pid"),
    "twice": ('{"pid": 7, "pid": 8}', "more than one pid"),
    "text": ('{"pid": "7"}', "not a process id"),
    "zero": ('{"pid": 0}', "not a process id"),
    "would wrap around": (json.dumps({"pid": 2**32 + 7}), "not a process id"),
    "deep": ('{"a": ' + "[" * 2**20, "nested too deeply"),
    "huge": (STATE + " " * 2**22, "larger than 4 MiB"),
    "root cgroup": ('{"pid": 9}', "in the root cgroup"),
    "cgroup v1": ('{"pid": 10}', "no 0:: line"),
    "process gone": ('{"pid": 11}', "11/cgroup: No such file"),
}


@pytest.mark.parametrize("name", BAD_STATES)
def test_a_state_that_leads_to_no_cgroup_fails(impatient, start, name):
    state, reason = BAD_STATES[name]
    assert_fails(start(impatient, state), reason)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (ARGUMENTS[:3], "expected SOCKET"),
        (("s" * 108, *ARGUMENTS[1:]), "too long"),
        ((SOCKET, "0000:3b:00.0 1", "1", "2"), "not a PCI address"),
        ((SOCKET, "0000:3b:00.0", "", "2"), "numbers of bytes"),
        ((SOCKET, "0000:3b:00.0", "1", "2Gi"), "numbers of bytes"),
    ],
)
def test_bad_arguments_fail(impatient, start, arguments, reason):
    assert_fails(start(impatient, arguments=arguments), reason)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"the driver is too old %s\n", "0000:3b:00.0: the driver is too old %s\n"),
        (b"okay\n", "okay"),
        (b"ok", "hung up"),
        (b"", "hung up"),
        pytest.param(b"x" * 5000, "xxxx", id="endless"),
    ],
)
def test_any_answer_but_ok_fails(patient, plugin, start, line, reason):
    listen(plugin)
    hook = start(patient)
    answer(plugin, line)
    assert_fails(hook, reason)


@pytest.mark.parametrize("stale_socket", [False, True])
def test_a_restarting_plugin_is_waited_for(patient, plugin, start, stale_socket):
    if stale_socket:
        with socket.socket(socket.AF_UNIX) as old:
            old.bind(SOCKET)
    hook = start(patient)
    # Its input is a file, so it first sleeps after a failed attempt to connect.
    eventually(lambda: "S (sleeping)" in Path(f"/proc/{hook.pid}/status").read_text())
    Path(SOCKET).unlink(missing_ok=True)
    listen(plugin)
    answer(plugin)
    assert_succeeds(hook)


def test_an_absent_plugin_fails(impatient, start):
    assert_fails(start(impatient), f"cannot reach the plugin at {SOCKET}")


def test_a_hung_plugin_fails_even_once_its_backlog_is_full(impatient, plugin, start):
    listen(plugin, backlog=0)
    assert_fails(start(impatient), "did not answer")
    assert_fails(start(impatient), "cannot reach the plugin")


@pytest.fixture
def cgroup():
    """A new unified cgroup below this process's."""
    unified = [hierarchy for hierarchy in cgroups.hierarchies() if not hierarchy.controllers]
    if not unified:
        pytest.skip("no unified cgroup hierarchy is mounted")
    directory = unified[0].current / f"limit-hook-test-{os.getpid()}"
    directory.mkdir()
    yield directory
    directory.rmdir()


@pytest.mark.root
def test_a_real_process_is_found_in_its_cgroup(program, cgroup, plugin, start):
    listen(plugin)
    own = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as container:
        (cgroup / "cgroup.procs").write_text(str(container.pid))
        hook = start(program, json.dumps({"annotations": {"pid": str(os.getpid())}, "pid": container.pid}))
        assert answer(plugin) == request_for(Path(own, cgroup.name))
        assert_succeeds(hook)
