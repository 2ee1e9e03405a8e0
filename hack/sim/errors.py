class SimError(Exception):
    """The simulator was asked for something that it cannot do."""
