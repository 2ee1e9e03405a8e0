"""Why a card could not do what was asked. Messages may reach tenants, so they name no process."""


class HardwareError(Exception):
    pass


class Busy(HardwareError):
    """A process runs on something that would have to change."""

    def __init__(self, message: str, pids: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.pids = pids


class InUse(Busy):
    """The driver refused though it lists no process: a monitor, or a process that is exiting."""


class ModeFixed(HardwareError):
    """Partitioning cannot be switched on or off without a reset that this platform does not allow."""


class Unfit(HardwareError):
    """The node or the card does not meet a requirement of passthrough."""


class Unreachable(HardwareError):
    """The card or its driver does not answer."""


class NoDriver(Unreachable):
    """No working driver is bound to the card."""


class Lost(Unreachable):
    """The driver has lost the card, or wants it reset."""


class Hung(Unreachable):
    """A call into the driver passed its deadline."""


class Interrupted(Unreachable):
    """The worker ended during the call, which may or may not have taken effect."""
