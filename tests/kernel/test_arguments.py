import pytest

from libos import limits
from libos.errors import InvalidCall
from libos.kernel import arguments


def check(rule, value, **more):
    schema = {"type": "object", "properties": {"a": rule}, **more}
    arguments.check_schema(schema)
    arguments.check_json({"a": value}, "The arguments")
    arguments.check("t", schema, {"a": value})


def test_usual_schemas_work():
    more = {"$defs": {"word": {"pattern": "^[a-z]+$"}}, "$schema": "draft-07"}
    rule = {"type": "array", "items": {"$ref": "#/$defs/word"}, "uniqueItems": True}
    check(rule, ("x", "y"), **more)
    for value, said in ((["x", "Y"], r"a\[1\]: 'Y' does not match"), (["x", "x"], "twice")):
        with pytest.raises(InvalidCall, match=said):
            check(rule, value, **more)


@pytest.mark.parametrize(
    "rule",
    [
        {"$ref": "other.json"},
        {"$id": "other.json"},
        {"$schema": "draft-07"},
        {"patternProperties": {}},
        {"pattern": r"(a)\1"},
        {"description": "x" * limits.SCHEMA_CHARS},
    ],
)
def test_a_schema_that_could_not_be_bounded_is_refused(rule):
    with pytest.raises(InvalidCall, match="schema"):
        arguments.check_schema({"type": "object", "properties": {"a": rule}})


@pytest.mark.parametrize("value", [b"", float("nan"), {1: 1}, 2**70, "x" * 2**20], ids=range(5))
def test_arguments_are_json(value):
    with pytest.raises(InvalidCall, match="JSON"):
        check({}, value)


@pytest.mark.slow
def test_no_schema_stalls_the_host():
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    for rule, value, said in (
        ({"pattern": "^(a+)+$"}, "a" * 10_000 + "b", "does not match"),
        ({"$ref": "#/properties/a"}, 1, "too long"),
        ({"$ref": "#/nowhere"}, 1, "can't be applied"),
        ({"$ref": "#/$defs/d0"}, "x" * 2000, "too long"),
        ({"anyOf": [False] * 1000}, "x" * 500_000, "too long"),
        ({"uniqueItems": True}, [{"n": n % 49_999} for n in range(50_000)], "twice"),
    ):
        with pytest.raises(InvalidCall, match=said):
            check(rule, value, **{"$defs": {**doubling, "d40": {}}})
