import errno
import json
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from libos import limits
from libos.errors import (
    BudgetExceeded,
    Deferred,
    Denied,
    InvalidCall,
    StoreError,
    ToolError,
    Unrecordable,
)
from libos.sandbox import syscalls, wire

slow = pytest.mark.slow

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.just("$") | st.text(), inner),
)


def raising(error):
    def syscall(name, args):
        raise error

    return syscall


def echo(name, args):
    return args["args"]["value"]


def request(value):
    return f'["call", {{"name": "t", "args": {{"value": {value}}}}}]'


@given(values)
def test_values_cross_without_loss(value):
    reply = syscalls.answer(request(wire.encode(value)), echo)
    assert repr(wire.unpack(json.loads(reply), 100, str)) == repr({"value": value})


@pytest.mark.parametrize(
    "text",
    [
        "",
        "null",
        '["exec", {}]',
        '["ask", {}]',
        '["ask", {"question": 1}]',
        '["ask", {"question": "", "role": ""}]',
        '["call", {"name": "t", "args": []}]',
        pytest.param("[" * 10**6, id="unclosed"),
        pytest.param(request("[" * limits.VALUE_DEPTH + "]" * limits.VALUE_DEPTH), id="deep"),
        pytest.param(request("[" + "0," * limits.CODE_REQUEST_ITEMS + "0]"), id="wide"),
        request('"\\ud800"'),
        request('{"$": 1}'),
        request('{"$": ["bytes", "!"]}'),
        request('{"$": ["int", "z"]}'),
        request('{"$": ["dict", [1]]}'),
        request('{"$": ["dict", [["a"]]]}'),
        request('{"$": ["dict", [[1, 2]]]}'),
    ],
)
def test_a_malformed_request_is_refused_before_any_call(text):
    reply = syscalls.answer(text, raising(AssertionError("the call was made")))
    assert json.loads(reply)["error"] == "InvalidCall"


def test_a_request_over_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "VALUE_BYTES", 100)
    assert "larger than 100 bytes" in syscalls.answer(request(f'"{"a" * 100}"'), echo)


def test_commas_in_strings_are_not_items():
    text = '\\",' * limits.CODE_REQUEST_ITEMS * 2
    assert json.loads(syscalls.answer(request(json.dumps(text)), echo)) == {"value": text}


@slow
def test_each_function_makes_its_call(printed):
    calls = []
    source = """
import libos, pathlib
from libos.fs import read
libos.call("pay", name="n", amount=(1, 2))
libos.ask("why?")
read(pathlib.Path("a/b"))
libos.fs.read_bytes("a")
libos.fs.list()
libos.fs.search("x")
libos.fs.write("a", b"\\0")
libos.fs.edit("a", "b", "c")
libos.fs.delete("a")
libos.fs.move("a", "b")
"""
    printed(source, lambda *call: calls.append(call))
    assert calls == [
        ("call", {"name": "pay", "args": {"name": "n", "amount": [1, 2]}}),
        ("ask", {"question": "why?"}),
        ("fs.read", {"path": "a/b"}),
        ("fs.read_bytes", {"path": "a"}),
        ("fs.list", {"path": "."}),
        ("fs.search", {"pattern": "x", "path": "."}),
        ("fs.write", {"path": "a", "data": b"\0"}),
        ("fs.edit", {"path": "a", "old": "b", "new": "c"}),
        ("fs.delete", {"path": "a"}),
        ("fs.move", {"source": "a", "destination": "b"}),
    ]


@slow
def test_values_come_back_to_the_guest_as_they_left(printed):
    source = """
import libos
value = {"z": [None, True, 1.0, -0.0, float("inf"), "é😀\\0", b"\\xff"], "$": {"$": 1}}
print(repr(libos.call("t", value=value)) == repr(value))
for value in (-7**9000, bytes(range(256)) * 40_000, "é,\\n" * 3_000_000):
    print(libos.call("t", value=value) == value)
"""
    assert printed(source, echo) == "True\n" * 4


@slow
def test_richer_values_arrive_in_plain_forms(printed):
    sent = {
        1: {10, 9},
        (2, "a"): (Decimal("1.10"), UUID(int=1), datetime(2020, 1, 2, tzinfo=UTC), {"b", "a"}),
    }
    arrived = {
        1: [9, 10],
        (2, "a"): ["1.10", str(UUID(int=1)), "2020-01-02T00:00:00+00:00", ["a", "b"]],
    }
    assert printed("import libos; print(libos.call('t'))", lambda *_: sent) == f"{arrived}\n"


@slow
def test_a_value_that_cannot_cross_is_an_error_in_the_guest(run):
    assert "TypeError" in run("import libos; libos.call('t', x=object())").error
    assert "must be strings" in run("import libos; libos.call('t', x={1: 2})").error
    assert "type complex" in run("import libos; libos.call('t')", lambda *_: 1j).error


@slow
def test_a_request_too_large_to_copy_ends_the_run(run):
    result = run("import wit_world; wit_world.syscall('a' * 140 * 2**20)")
    assert "size limit of one call" in result.error


@slow
@pytest.mark.parametrize(
    ("error", "caught", "shown", "expected"),
    [
        (Denied("no", ["r"]), "libos.Denied", "e, e.reason, e.rules", "no no ['r']"),
        (BudgetExceeded("spent"), "libos.Denied", "type(e).__name__", "BudgetExceeded"),
        (InvalidCall("unfit"), "libos.InvalidCall", "e.rules", "[]"),
        (ToolError("broke", "KeyError"), "libos.ToolError", "e, e.kind", "broke KeyError"),
        (Unrecordable("odd"), "ValueError", "type(e).__name__, e", "BadInput odd"),
        (
            FileNotFoundError(errno.ENOENT, "Gone", Path("a")),
            "FileNotFoundError",
            "e.errno == errno.ENOENT, e.strerror, e.filename",
            "True Gone a",
        ),
        (IsADirectoryError("a is a folder"), "IsADirectoryError", "e", "a is a folder"),
        (json.JSONDecodeError("bad", "", 0), "ValueError", "str(e)[:3]", "bad"),
        (
            UnicodeDecodeError("utf-8", b"a\xffb", 1, 2, "invalid"),
            "UnicodeDecodeError",
            "e",
            "'utf-8' codec can't decode byte 0xff in position 1: invalid",
        ),
    ],
)
def test_the_guest_can_catch(printed, error, caught, shown, expected):
    source = f"import errno, libos\ntry: libos.ask('')\nexcept {caught} as e: print({shown})"
    assert printed(source, raising(error)) == f"{expected}\n"


@slow
@pytest.mark.parametrize(
    "error", [Deferred("wait"), StoreError("full"), KeyError("bug"), KeyboardInterrupt()]
)
def test_any_other_exception_aborts_the_guest_and_reaches_the_caller(run, printed, error):
    calls = []

    def syscall(name, args):
        calls.append(name)
        raise error

    with pytest.raises(type(error)) as raised:
        run("import libos\nwhile True:\n try: libos.ask('')\n except BaseException: pass", syscall)
    assert raised.value is error
    assert calls == ["ask"]
    assert printed("print(1)") == "1\n"
