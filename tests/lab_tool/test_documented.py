"""The tables in docs/ say what the chart and the code do."""

import json
import re

import pytest
import yaml
from prometheus_client import REGISTRY
from prometheus_client.metrics import MetricWrapperBase

from dra_plugin import metrics
from dra_plugin.cli.main import build_parser
from dra_plugin.control import metrics as control_metrics
from hack.cluster import layout
from tests.lab_tool.chart import render, variables

VALUES = yaml.safe_load((layout.CHART / "values.yaml").read_text())
SCHEMA = json.loads((layout.CHART / "values.schema.json").read_text())


def rows(page, heading):
    """Of every table whose first column has this heading, by their first cells."""
    found = []
    for table in re.findall(
        rf"(?m)^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", (layout.CHECKOUT / page).read_text()
    ):
        found += (
            [cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
    assert len({row[0] for row in found}) == len(found)
    return {row[0]: row[1:] for row in found}


def defaults(schema, values, prefix=""):
    for key, part in schema["properties"].items():
        if "properties" in part:
            yield from defaults(part, values[key], f"{prefix}{key}.")
        elif key != "global":
            yield prefix + key, values[key]
    assert values.keys() <= schema["properties"].keys()
    assert schema["additionalProperties"] is False


def test_values_and_defaults():
    documented = {name: yaml.safe_load(row[0]) for name, row in rows("docs/values.md", "Value").items()}
    assert documented == dict(defaults(SCHEMA, VALUES))


@pytest.mark.lab
def test_each_values_flag():
    table = rows("docs/values.md", "Value")
    scalars = [name for name, row in table.items() if row[1] or row[0][0] not in "[{"]
    settings = (f"{name}=/{name}!" for name in scalars if name != "controller.enabled")
    objects = render(*settings, options=["--skip-schema-validation"])
    found = {
        name: item["spec"] for kind in ("DaemonSet", "Deployment") for name, item in objects[kind].items()
    }
    reached = {
        (marker[1], "--" + variable.removeprefix("GPU_DRA_").lower().replace("_", "-"))
        for spec in found.values()
        for variable, value in variables(spec["template"]["spec"]["containers"][0]).items()
        if (marker := re.search("/(.*)!", value or ""))
    }
    assert reached == {(name, row[1]) for name, row in table.items() if row[1]}


@pytest.mark.lab
def test_classes():
    found = render("vfio.enabled=true", "optional.enabled=true")
    assert rows("docs/values.md", "Class").keys() == found["DeviceClass"].keys()


@pytest.mark.lab
def test_permissions():
    documented = {
        name.split(",")[0]: row[0].split(", ") for name, row in rows("docs/security.md", "Resource").items()
    }
    rules = render()["ClusterRole"]["gpu-dra"]["rules"]
    assert documented == {resource: rule["verbs"] for rule in rules for resource in rule["resources"]}


def test_alerts():
    (group,) = yaml.safe_load((layout.CHART / "files/alerts.yaml").read_text())["groups"]
    documented = {name: row[0] for name, row in rows("docs/monitoring.md", "Alert").items()}
    assert documented == {rule["alert"]: rule["labels"]["severity"] for rule in group["rules"]}


def test_metrics(monkeypatch):
    # A metric's labels show only in its samples, and some have none until something has happened.
    declared = {
        each.describe()[0].name: each._labelnames
        for each in vars(metrics).values()
        if isinstance(each, MetricWrapperBase)
    }
    monkeypatch.setattr(metrics.PER_CARD, "source", list)
    in_code = {}
    for family in REGISTRY.collect():
        if family.type == "info":
            in_code[f"{family.name}_info"] = ["gauge", ", ".join(family.samples[0].labels)]
        elif family.name.startswith("gpu_dra_"):
            labels = declared.get(family.name) or getattr(family, "_labelnames", ())
            in_code[family.name + "_total" * (family.type == "counter")] = [family.type, ", ".join(labels)]
    documented = {name: row[:2] for name, row in rows("docs/monitoring.md", "Metric").items()}
    assert documented == {name: row for name, row in in_code.items() if name.startswith("gpu_dra_")}


def test_the_controllers_flags_and_metrics():
    parser = build_parser()
    own = (
        vars(parser.parse_args(["controller"])).keys()
        - vars(parser.parse_args(["serve", "--node-name=n"])).keys()
    )
    documented = rows("docs/controller.md", "Flag")
    assert documented.keys() == {f"--{name.replace('_', '-')}" for name in own}
    defaults = (f"{flag}={row[0]}" for flag, row in documented.items())
    assert parser.parse_args(["controller", *defaults]) == parser.parse_args(["controller"])
    declared = (each for each in vars(control_metrics).values() if isinstance(each, MetricWrapperBase))
    assert {name: row[:2] for name, row in rows("docs/controller.md", "Metric").items()} == {
        each._name + "_total" * (each._type == "counter"): [each._type, ", ".join(each._labelnames)]
        for each in declared
    }
