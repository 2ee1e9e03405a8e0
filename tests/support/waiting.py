import time


def eventually(condition, timeout=30, pause=0.01, explain=lambda: ""):
    """Wait until `condition` returns something true, and return that."""
    end = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < end, f"still {result!r} after {timeout} s\n{explain()}"
        time.sleep(pause)
    return result
