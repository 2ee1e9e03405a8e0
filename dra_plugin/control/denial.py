"""Why an object is not admitted."""

import difflib
from collections.abc import Iterable


class Denial(Exception):
    """The message goes to whoever wrote the object, and names the field."""


def nearest(word: str, known: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(word[:128], sorted(known), n=3, cutoff=0.5)
