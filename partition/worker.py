"""Runs a vendor library in a child process that can be replaced.

A call into a driver cannot be cancelled, and a loaded library cannot follow a driver upgrade.
The child is started by `subprocess`, because gRPC does not survive a bare fork.
"""

import contextlib
import itertools
import pickle
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from typing import Any

from partition.errors import Hung, Interrupted


class Worker:
    """Calls the functions of `module` in one child, any number at a time."""

    def __init__(self, module: str, deadline_s: float) -> None:
        self.started = time.monotonic()
        self.deadline_s = deadline_s
        self._lock = threading.Lock()
        self._calls: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        self._retired = False
        self._ended = threading.Event()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "partition.worker_child", module],
                stdin=theirs.fileno(),
                start_new_session=True,  # Ctrl-C must not end a carve that the parent is draining
            )
        threading.Thread(target=self._receive, name="worker-replies", daemon=True).start()

    @property
    def retired(self) -> bool:
        return self._retired

    def call(self, function: str, *args: object, deadline_s: float | None = None) -> Any:
        deadline_s = deadline_s or self.deadline_s
        reply: Future[Any] = Future()
        with self._lock:
            if self._retired:
                raise Interrupted("the driver worker was being replaced")
            number = next(self._numbers)
            self._calls[number] = reply
            with contextlib.suppress(OSError):  # a dead child fails the call in _receive
                self._socket.sendall(pickle.dumps((number, function, args)))
        try:
            return reply.result(deadline_s)
        except TimeoutError:
            # At once: left to run, the call could take effect after the card has a new tenant.
            self._abort()
            raise Hung(f"the driver did not answer within {deadline_s:g} s") from None
        finally:
            with self._lock:
                del self._calls[number]
                self._end_if_done()

    def retire(self) -> None:
        """Take no more calls, and end the child once those on other cards have finished."""
        with self._lock:
            self._retired = True
            self._end_if_done()

    def wait_for_end(self, timeout_s: float) -> bool:
        """A killed child lives on for as long as one of its calls is stuck in the kernel."""
        return self._ended.wait(timeout_s)

    def _end_if_done(self) -> None:
        if self._retired and not self._calls:
            self._process.kill()

    def _receive(self) -> None:
        with (
            self._socket.makefile("rb") as stream,
            contextlib.suppress(EOFError, OSError, pickle.PickleError),
        ):
            while True:
                number, result, error = pickle.load(stream)
                with self._lock:
                    if (reply := self._calls.get(number)) and not reply.done():
                        reply.set_exception(error) if error else reply.set_result(result)
        self._abort()
        self._socket.close()
        self._process.wait()
        self._ended.set()

    def _abort(self) -> None:
        self._process.kill()
        with self._lock:
            self._retired = True
            for reply in self._calls.values():
                if not reply.done():
                    reply.set_exception(Interrupted("the driver worker ended during the call"))
