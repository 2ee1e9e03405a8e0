"""Input for properties: any JSON, and good samples with a few places changed."""

import copy

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

ODD = [
    *(None, True, False, 0, -1, 1, 100, 101, 2**63, 10**300, 0.5, 1e308),
    *(
        "",
        " ",
        "0",
        "-1",
        "101%",
        "1e99Ei",
        ".5Gi",
        "٣",
        "9" * 5000,
        "\ud800",
        "a\nb",
        "../x",
        '"',
        "{0}",
        "[key]",
    ),
]
SCALARS = st.sampled_from(ODD) | st.text(max_size=8)
JSON = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=3), SCALARS, max_size=2)
# Of a typed field, in which the API server has replaced what is no Unicode.
TEXT = st.sampled_from([odd for odd in ODD if isinstance(odd, str) and odd != "\ud800"]) | st.text(max_size=8)


@st.composite
def mutated(draw, sample, values=JSON):
    """With up to three values replaced, removed, renamed or taken from another place."""
    root = [copy.deepcopy(sample)]
    for _ in range(draw(st.integers(0, 3))):
        places = list(_places(root))
        holder, key = draw(st.sampled_from(places[::-1]))
        change = draw(st.sampled_from(["replace", "copy", "remove", "rename"]))
        if change == "copy":
            other, other_key = draw(st.sampled_from(places))
            holder[key] = copy.deepcopy(other[other_key])
        elif change == "remove" and holder is not root:
            del holder[key]
        elif change == "rename" and isinstance(holder, dict):
            holder[str(draw(SCALARS))] = holder.pop(key)
        else:
            holder[key] = draw(values)
    return root[0]


@st.composite
def damaged(draw, data):
    """With a stretch of bytes, which may be all of them, replaced."""
    start = draw(st.integers(0, len(data)))
    end = start + draw(st.sampled_from([1, 0, 8, len(data)]))
    filling = st.binary(max_size=8) | st.sampled_from([b"7", b"[" * 5000, b"9" * 5000, b"e999", b"\0" * 512])
    return data[:start] + draw(filling) + data[end:]


def outcomes(config, check, *strategies, examples=120):
    """Runs a property. What it has returned shows whether it reached each side."""
    found = set()
    examples *= 30 if config.getoption("--soak") else 1

    @settings(max_examples=examples, suppress_health_check=[HealthCheck.too_slow])
    @given(st.tuples(*strategies))
    def holds(arguments):
        found.add(check(*arguments))

    holds()
    return found


def assert_one_short_line(message):
    assert message.isprintable()
    assert len(message) < 2000


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
