"""Runs in the guest: calls the functions that the host sends, and answers with what they return or raise."""

import io
import os
import pickle
import time
import traceback
from pathlib import Path

PORT = "agent"


def _open_port() -> int:
    """The port is named a moment after its driver has loaded."""
    while True:
        for name in Path("/sys/class/virtio-ports").glob("*/name"):
            if name.read_text().strip() == PORT:
                return os.open(f"/dev/{name.parent.name}", os.O_RDWR)
        time.sleep(0.02)


def _answer(request: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(request)
        return pickle.dumps((function(*arguments), None))
    except Exception as error:
        error.add_note(f"In the guest:\n{traceback.format_exc()}")
        return pickle.dumps((None, error))


def main() -> None:
    port = io.FileIO(_open_port(), "r+")
    reader, writer = io.BufferedReader(port), io.BufferedWriter(port)
    answer = pickle.dumps((None, None))  # tells the host that it may send
    while True:
        pickle.dump(answer, writer)
        writer.flush()
        # Pickled twice, so that a function which cannot be imported leaves the stream in step.
        answer = _answer(pickle.load(reader))


if __name__ == "__main__":
    main()
