import itertools

import pytest


class Killed(BaseException):
    """Passes every handler in the product, as a kill does."""


def run_killed(effects, step, action):
    """Run `action`, and die right after its effect number `step`. False if it has fewer.

    `effects` has the names of the methods that count, by class.
    """
    counter = itertools.count()

    def dying(original):
        def method(*args):
            result = original(*args)
            if next(counter) == step:
                raise Killed
            return result

        return method

    with pytest.MonkeyPatch.context() as patch:
        for kind, names in effects.items():
            for name in names:
                patch.setattr(kind, name, dying(getattr(kind, name)))
        try:
            action()
        except Killed:
            return True
    return False
