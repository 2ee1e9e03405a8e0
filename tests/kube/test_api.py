from dra_plugin.kube.api import parse_object


def test_a_claim_nested_deeper_than_python_parses_costs_only_its_deep_part():
    deep = "[" * 200_000 + '"]"' + "]" * 200_000
    parsed = parse_object(f'{{"before": "[\\"{{", "deep": {deep}, "after": [1]}}'.encode())
    assert (parsed["before"], parsed["after"]) == ('["{', [1])
    assert str(parsed["deep"]) == "[" * 62 + "None" + "]" * 62
