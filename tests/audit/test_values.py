import enum
import math
from collections import OrderedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from libos import Unrecordable, limits
from libos.audit.values import canonical, freeze, thaw

scalars = st.one_of(
    *(st.none(), st.booleans(), st.integers(-(2**200), 2**200), st.floats(allow_nan=False)),
    *(st.text(), st.binary(), st.uuids(), st.dates(), st.datetimes(), st.times()),
    *(st.timedeltas(), st.decimals(allow_nan=False)),
)
hashables = scalars | st.tuples(scalars, st.frozensets(st.integers() | st.text()))
values = st.deferred(
    lambda: (
        hashables
        | st.sets(hashables, max_size=3)
        | st.lists(values, max_size=3)
        | st.tuples(values)
        | st.dictionaries(hashables, values, max_size=3)
    )
)


def shape(value):
    if isinstance(value, dict):
        return [(shape(key), shape(item)) for key, item in value.items()]
    return type(value), [*map(shape, value)] if isinstance(value, list | tuple) else None


@given(values)
def test_a_value_comes_back_equal_with_its_types_and_order(value):
    back = thaw(freeze(value))
    assert back == value
    assert shape(back) == shape(value)


def test_nan_and_subclasses_of_plain_types():
    assert math.isnan(thaw(freeze([math.nan]))[0])
    value = OrderedDict(b=enum.StrEnum("E", "x").x, a=enum.IntEnum("N", "one").one)
    assert repr(thaw(freeze(value))) == "{'b': 'x', 'a': 1}"


def test_canonical_bytes_ignore_the_order_of_keys_but_not_types():
    assert canonical({"a": 1, "b": {"x", "y"}}) == canonical({"b": {"y", "x"}, "a": 1})
    assert len({canonical([value]) for value in (1, True, 1.0, "1", b"1", (1,), [1])}) == 7


def test_what_would_not_come_back_is_refused_by_its_field(monkeypatch):
    loop = []
    loop.append(loop)
    monkeypatch.setattr(limits, "VALUE_BYTES", 1000)
    for value, message in [
        ({"rows": [1, object()]}, r"args\['rows'\]\[1\] .* builtins.object"),
        ({"name": ["ok", "\ud800"]}, r"args\['name'\]\[1\] .* not valid Unicode"),
        (loop, "contains itself"),
        (bytes(2000), "is over"),
    ]:
        with pytest.raises(Unrecordable, match=message):
            freeze(value, "args")
