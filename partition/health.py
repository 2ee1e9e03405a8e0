"""What a driver says about a card's health. No I/O."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
    """An error that the driver reported once."""

    xid: int | None  # None for an uncorrectable memory error
    instance_id: int | None = None  # None unless it names one partition


@dataclass(frozen=True)
class Health:
    events: tuple[Event, ...] = ()  # since the last look
    lost: str | None = None  # why the card could not be read
    remedy: str | None = None  # what the driver asks for, such as "a reset"
    memory_errors: int = 0  # uncorrectable ones, since the last reset
    odometer: int | None = None  # only grows, until the card is reset
