"""One run of a control daemon's process, from its start to its end."""

import contextlib
import marshal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from partition.errors import HardwareError
from partition.mps.control import Control, brief

_FIRST_PAUSE_S, _LAST_PAUSE_S = 0.002, 0.1
_PACKAGES = str(Path(__file__).parents[2])
_LAUNCH = "import sys; sys.path.append(sys.argv.pop(1)); from partition.mps.launch import main; main()"


class Run:
    def __init__(self, control: Control, mark: str, on_exit: Callable[[], None]) -> None:
        self.control = control
        self.started = time.monotonic()
        self.ended = threading.Event()
        command = [control.driver.control, *control.daemon_arguments()]
        nodes = [(node.path, node.major, node.minor) for node in control.driver.nodes]
        plan = marshal.dumps((command, control.environment, mark, nodes, control.binds))
        with control.folders.output.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _LAUNCH, _PACKAGES, plan.hex()],
                stdin=subprocess.PIPE,  # held open: in the foreground, the daemon exits at its end
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        threading.Thread(target=self._reap, args=(on_exit,), name="mps-exit", daemon=True).start()

    def wait_until_ready(self, timeout_s: float) -> None:
        end = time.monotonic() + timeout_s
        pause = _FIRST_PAUSE_S
        while not self.ended.wait(pause):
            try:
                self.control.ping()
            except HardwareError as error:
                if time.monotonic() > end:
                    raise HardwareError(self._with_last_words(str(error))) from None
                pause = min(pause * 1.1, _LAST_PAUSE_S)
            else:
                self.control.apply_defaults()
                return
        raise HardwareError(self.epitaph())

    def epitaph(self) -> str:
        status = self._process.returncode
        if status < 0:
            return f"it was killed by signal {-status}"
        return self._with_last_words(f"it exited with status {status}")

    def ask_to_quit(self) -> bool:
        with contextlib.suppress(HardwareError):
            self.control.quit()
            return True
        return False

    def kill(self, timeout_s: float) -> bool:
        self._process.kill()
        return self.ended.wait(timeout_s)

    def _with_last_words(self, text: str) -> str:
        words = brief(self.control.folders.last_words())
        return f"{text}; its log ends with {words!r}" if words else text

    def _reap(self, on_exit: Callable[[], None]) -> None:
        self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()
        self.ended.set()
        on_exit()
