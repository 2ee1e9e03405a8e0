import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_plugin.model.claims import configs_of, holdings_of
from dra_plugin.model.config import parse_config
from dra_plugin.model.quantity import format_mib, parse_bytes
from dra_plugin.model.refusal import Refusal
from tests.support.claims import CARD, POOL, allocated, config, parameters, result

SMALL = f"{CARD}-mig-1g10gb-6"


def mps(**fields):
    return parameters("GpuConfig", sharing={"strategy": "MPS", "mpsConfig": fields})


def claim_with(results, *configs):
    ref, claim = allocated("a", *results, configs=configs)
    return claim, holdings_of(ref, claim, POOL)


@pytest.mark.parametrize(
    ("given_parameters", "message"),
    [
        ("text", 'parameters: "text" is not an object'),
        (
            {"kind": "GpuConfig"},
            "parameters.apiVersion: got null; allowed: resource.gpu.deckhouse.io/v1alpha1",
        ),
        (parameters("gpuconfig"), "allowed: GpuConfig, MigDeviceConfig, VfioDeviceConfig"),
        (parameters("VfioDeviceConfig", x=1), "parameters.x: unknown field; allowed: apiVersion, kind"),
        (parameters("GpuConfig", memory_limit="1Gi"), "allowed: apiVersion, kind, sharing, memoryLimit"),
        (parameters("GpuConfig", sharing="MPS"), 'parameters.sharing: "MPS" is not an object'),
        (
            parameters("GpuConfig", sharing={"strategy": "mps"}),
            "parameters.sharing.strategy: got \"mps\"; allowed: 'MPS' or 'TimeSlicing'",
        ),
        (mps(threads=1), "parameters.sharing.mpsConfig.threads: unknown field; allowed: defaultActiveThread"),
        (mps(defaultActiveThreadPercentage=0), "Percentage: 0 is not a whole number from 1 to 100"),
        (mps(defaultActiveThreadPercentage=True), "Percentage: true is not a whole number"),
        (mps(defaultPinnedDeviceMemoryLimit="1GB"), 'Limit: "1GB" is not a quantity'),
        (mps(defaultPerDevicePinnedMemoryLimit={"first": "1Gi"}), "neither a card's UUID nor"),
        (
            mps(defaultPerDevicePinnedMemoryLimit={f"MIG-{'0' * 36}": "1Gi"}),
            "a device's index in the request",
        ),
        (parameters("GpuConfig", sharing=json.loads("[" * 60 + "]" * 60)), "nested more than 8 deep"),
        (parameters("GpuConfig", memoryLimit="120%"), "parameters.memoryLimit"),
        (parameters("GpuConfig", sharing={"strategy": "TimeSlicing", "mpsConfig": {}}), "keep one"),
        (
            parameters("MigDeviceConfig", sharing={"strategy": "TimeSlicing"}),
            "MIG device sharing supports only MPS strategy",
        ),
    ],
)
def test_an_error_names_the_field_and_what_is_allowed(given_parameters, message):
    with pytest.raises(Refusal, match=f"^InvalidConfig: .*{re.escape(message)}"):
        parse_config(given_parameters)


@pytest.mark.parametrize(
    ("percent", "size"), [("25", "1024Mi"), (" 25 ", " 1Gi"), (25.0, 2**30), (25, "1 Gi"), (25, "1.0Gi")]
)
def test_numbers_mean_the_same_however_they_are_typed(percent, size):
    typed = mps(defaultActiveThreadPercentage=percent, defaultPinnedDeviceMemoryLimit=size)
    clean = mps(defaultActiveThreadPercentage=25, defaultPinnedDeviceMemoryLimit="1Gi")
    assert parse_config(typed) == parse_config(clean)


WORDS = (
    st.sampled_from(
        [
            "sharing",
            "strategy",
            "MPS",
            "mpsConfig",
            "timeSlicingConfig",
            "interval",
            "memoryLimit",
            "80%",
            "1e99Ei",
            "defaultPerDevicePinnedMemoryLimit",
            "defaultActiveThreadPercentage",
            "0",
            "[key]",
        ]
    )
    | st.text()
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
)


@pytest.mark.slow
@given(st.sampled_from(["GpuConfig", "MigDeviceConfig"]), st.dictionaries(WORDS, JSON, max_size=3))
def test_any_input_gives_a_config_or_one_short_line(kind, fields):
    try:
        outcome = type(parse_config(fields | parameters(kind))).__name__
    except Refusal as refusal:
        outcome = str(refusal)
    assert outcome == kind or (outcome.startswith("InvalidConfig") and outcome.isprintable())
    assert len(outcome) < 3000


def test_the_last_match_wins_whole_and_a_claim_beats_its_class():
    claim, holdings = claim_with(
        [result(CARD, "big/first"), result("gpu-0000-5e-00-0", "other")],
        config("GpuConfig", ["big"], memoryLimit="1Gi"),
        config("GpuConfig", source="FromClass", sharing={"strategy": "MPS"}),
        {"source": "FromClaim", "opaque": {"driver": "other.example", "parameters": 5}},
    )
    big, other = (configs_of(claim, holdings)[holding] for holding in holdings)
    assert (big.memory_limit, big.sharing, other.sharing.strategy) == (2**30, None, "MPS")


def test_an_entry_for_every_request_applies_to_its_kind_of_device():
    claim, holdings = claim_with([CARD, result(SMALL, "small")], config("MigDeviceConfig"))
    assert [holding.device for holding in configs_of(claim, holdings)] == [SMALL]


@pytest.mark.parametrize(
    ("device", "entry", "message"),
    [
        (SMALL, config("GpuConfig"), "which got a MIG partition; use MigDeviceConfig"),
        (CARD, config("MigDeviceConfig", ["gpu"]), "which got a whole card; use GpuConfig"),
    ],
)
def test_configuration_for_the_other_kind_of_device_is_refused_not_ignored(device, entry, message):
    with pytest.raises(Refusal, match=message):
        configs_of(*claim_with([device], entry))


@given(st.integers(0, 2**32))
def test_a_size_is_written_in_its_largest_unit_and_reads_back(mib):
    assert parse_bytes(format_mib(mib)) == mib * 2**20
    assert not format_mib(mib * 1024).endswith("Mi")
