"""The child side of `partition.worker`. It imports little, since its memory counts on every node."""

import contextlib
import importlib
import os
import pickle
import socket
import sys
import threading
import traceback

from partition.errors import HardwareError


def main() -> None:
    module = importlib.import_module(sys.argv[1])
    parent = socket.socket(fileno=sys.stdin.fileno())
    sending = threading.Lock()

    def run(number: int, function: str, args: tuple[object, ...]) -> None:
        result, error = None, None
        try:
            result = getattr(module, function)(*args)
        except HardwareError as failure:
            error = failure
        except Exception as bug:
            traceback.print_exc()
            error = HardwareError(f"the driver worker failed in {function}: {bug!r}")
        with sending, contextlib.suppress(OSError):
            parent.sendall(pickle.dumps((number, result, error)))

    with parent.makefile("rb") as stream, contextlib.suppress(EOFError, OSError, pickle.PickleError):
        while True:
            threading.Thread(target=run, args=pickle.load(stream), daemon=True).start()
    # The parent is gone. Stop at once: its successor must be alone in changing the cards.
    os._exit(0)


if __name__ == "__main__":
    main()
