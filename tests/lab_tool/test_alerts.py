"""The alert rules, under promtool."""

import subprocess
from pathlib import Path

import pytest
import yaml

from hack.cluster import layout, packages

RULES = layout.CHART / "files/alerts.yaml"
CASES = Path(__file__).with_name("alert-cases.yaml")


@pytest.mark.lab
def test_the_alerts_fire_when_they_should_and_only_then():
    packages.fetch_monitoring()
    for arguments in (("check", "rules", "--lint-fatal", RULES), ("test", "rules", CASES)):
        subprocess.run([packages.program("promtool"), *arguments], check=True)


def test_every_alert_has_a_case_in_which_it_fires_and_one_in_which_it_does_not():
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    cases = (case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"])
    assert {(case["alertname"], "exp_alerts" in case) for case in cases} == {
        (rule["alert"], fires) for rule in group["rules"] for fires in (True, False)
    }
