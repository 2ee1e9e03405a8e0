"""How the lab fails."""

from hack.cluster import layout


class LabError(Exception):
    """A failure that the user can act on, shown without a traceback."""


def tail(text: str, lines: int = 25) -> str:
    return "\n".join(f"    {line[:400]}" for line in text.splitlines()[-lines:])


def log_tail(name: str) -> str:
    log = layout.log_file(name)
    return f"The end of {log}:\n{tail(log.read_text(errors='replace'))}"
