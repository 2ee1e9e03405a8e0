"""Kubernetes quantities, as far as sizes of memory need them."""

import math
import re
from fractions import Fraction

_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "Pi": 2**50, "Ei": 2**60}
_DECIMAL = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "P": 10**15, "E": 10**18}
_QUANTITY = re.compile(r"\+?([0-9]{0,20}\.?[0-9]{1,20}(?:[eE][+-]?[0-9]{1,2})?) ?([A-Za-z]{0,2})")


def parse_bytes(text: str) -> int | None:
    match = _QUANTITY.fullmatch(text.strip())
    unit = (_BINARY | _DECIMAL).get(match[2]) if match else None
    return math.ceil(Fraction(match[1]) * unit) if match and unit else None


def format_mib(mib: int) -> str:
    """In the form that the API server stores, so that a slice read back equals the one written."""
    size = mib * _BINARY["Mi"]
    suffix = next(suffix for suffix, unit in reversed(_BINARY.items()) if size % unit == 0)
    return f"{size // _BINARY[suffix]}{suffix}" if size else "0"
