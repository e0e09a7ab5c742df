import json

import pytest

from libos.adapters.mcp import wire


@pytest.mark.parametrize(
    "value", [2**63 - 1, -(2**63) - 1, 2**64, 10**400, 0.1, 1e300, "1" * 30, "😀", {"b": 1, "a": 2}]
)
def test_a_value_passes_as_it_came(value):
    message = wire.compose("x", value=value)
    passed = json.loads(wire.dump(wire.parse(json.dumps(message).encode())))
    assert repr(passed) == repr(message)


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999", "9" * 5000])
def test_what_is_no_json_number_is_refused(number):
    with pytest.raises(wire.Fault, match="not JSON"):
        wire.parse(f'{{"jsonrpc": "2.0", "method": "x", "params": {{"n": {number}}}}}'.encode())


def test_half_of_a_pair_is_replaced():
    message = wire.parse(rb'{"jsonrpc": "2.0", "method": "x", "params": {"a": "\uD83D!"}}')
    assert message["params"] == {"a": "?!"}
