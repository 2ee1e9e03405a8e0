"""The burst excuses one fault of the scheduler. It must excuse nothing else."""

import pytest

from tests.support.burst import check_no_card_was_booked_twice, check_none_met_a_conflict
from tests.support.claim_watch import ClaimHistory

CARD, OTHER_CARD = "gpu-0000-3b-00-0", "gpu-0000-3c-00-0"
MET = "INFO Claim red/two (b) meets a DeviceConflict with the claims a\n"
REFUSED = "WARNING Could not prepare claim red/two (b): DeviceConflict: it is held\n"


def doubled_after(*steps):
    history = ClaimHistory()
    for uid, device in steps:
        result = {"device": device} | ({"shareID": uid} if device and device.endswith("-mps") else {})
        status = {"allocation": {"devices": {"results": [result]}}} if device else {}
        history.note({"type": "MODIFIED", "object": {"metadata": {"uid": uid}, "status": status}}, 0)
    return history.doubled


@pytest.mark.parametrize("second", [CARD, f"{CARD}-mig-3g40gb-4"])
def test_a_conflict_between_overlapping_exclusive_allocations_is_excused(second):
    doubled = doubled_after(("a", CARD), ("b", second))
    assert doubled == {"a": CARD, "b": second}
    check_none_met_a_conflict(MET + REFUSED, doubled)


@pytest.mark.parametrize(
    "steps",
    [
        [("a", f"{CARD}-mps"), ("b", CARD)],
        [("a", CARD), ("a", None), ("b", CARD)],
        [("a", CARD), ("a", CARD), ("b", OTHER_CARD)],
        [("c", OTHER_CARD), ("d", OTHER_CARD)],
        [("a", CARD), ("b", CARD), ("c", OTHER_CARD), ("d", OTHER_CARD)],
    ],
    ids=["a share", "one after the other", "no overlap", "other claims", "several cards"],
)
def test_any_other_conflict_fails(steps):
    with pytest.raises(AssertionError):
        check_none_met_a_conflict(MET + REFUSED, doubled_after(*steps))


def test_any_other_failure_of_an_excused_claim_fails():
    log = MET + REFUSED.replace("DeviceConflict", "DeviceBusy")
    with pytest.raises(AssertionError, match="DeviceBusy"):
        check_none_met_a_conflict(log, {"a": CARD, "b": CARD})


def test_two_claims_are_never_prepared_on_one_card_together():
    one, two = ([f"Prepared claim red/{n} (u): {CARD}", f"Released claim red/{n} (u)"] for n in "ab")
    check_no_card_was_booked_twice("\n".join(one + two))
    with pytest.raises(AssertionError):
        check_no_card_was_booked_twice("\n".join([one[0], two[0], one[1], two[1]]))
