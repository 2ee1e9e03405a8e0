import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_plugin.model.grants import Grant, filter_test, grant_filter, granted

CARD = "node-1-gpu-0000-3b-00-0"
LABELS = {"pool": "train"}
names = st.from_regex(r"[a-z][a-z0-9-]{0,20}", fullmatch=True)


def grant(name, *namespaces, **spec):
    return Grant.of({"metadata": {"name": name}, "spec": {"namespaces": namespaces, **spec}})


def passes(namespace, text):
    patterns = re.findall(r'matches\("([^"]*)"\)', filter_test(namespace))
    assert patterns
    return all(re.search(pattern, text) for pattern in patterns)


def test_only_an_exclusive_grant_binds_unless_grants_are_required():
    grants = [grant(CARD, "a"), grant("all", "b", selector={})]
    assert granted(grants, CARD, LABELS, required=False) is None
    assert granted(grants, CARD, LABELS, required=True) == {"a", "b"}
    assert granted(grants[:1], "another", LABELS, required=True) == frozenset()
    grants[0] = grant(CARD, "a", exclusive=True)
    assert granted(grants, CARD, LABELS, required=False) == granted(grants, CARD, LABELS, True) == {"a"}


@pytest.mark.parametrize(
    ("operator", "key", "values", "matches"),
    [
        ("In", "pool", ["train", "x"], True),
        ("In", "other", ["train"], False),
        ("NotIn", "pool", ["train"], False),
        ("NotIn", "other", ["train"], True),
        ("Exists", "pool", None, True),
        ("DoesNotExist", "pool", None, False),
        ("DoesNotExist", "other", None, True),
        ("Later", "pool", None, False),
    ],
)
def test_selectors_match_as_label_selectors_do(operator, key, values, matches):
    chosen = grant(
        "g", "a", selector={"matchExpressions": [{"key": key, "operator": operator, "values": values}]}
    )
    assert chosen.covers(CARD, LABELS) == matches
    assert not chosen.covers(CARD, None)


def test_a_grant_with_a_selector_is_not_for_the_card_whose_name_it_has():
    assert not grant(CARD, "a", selector={"matchLabels": {"pool": "other"}}).covers(CARD, LABELS)


@pytest.mark.slow
@given(st.frozensets(names, max_size=40))
def test_the_filter_fits_an_attribute_and_passes_every_granted_namespace(namespaces):
    text = grant_filter(namespaces)
    assert len(text) == 64
    assert all(passes(namespace, text) for namespace in namespaces)


@pytest.mark.parametrize(("count", "most"), [(0, 0), (10, 2), (30, 20)])
def test_the_filter_passes_few_others(count, most):
    text = grant_filter(frozenset(f"team-{n}" for n in range(count)))
    assert sum(passes(f"other-{n}", text) for n in range(2000)) <= most


def test_the_filter_is_as_the_selectors_of_stored_claims_expect():
    assert (
        grant_filter(frozenset(["team"]))
        == "AAAEAAAAAAAAAAAAAAAAAAAAAAAABAAAAACAAAAAAAAAAAAAAAAAAAAAAACAAAAA"
    )
