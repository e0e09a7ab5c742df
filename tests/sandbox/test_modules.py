import functools

import pytest
from wasmtime import wat2wasm

from libos import limits
from libos.errors import BadInput
from libos.sandbox import modules
from tests.wasi_modules import ECHO, module

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(modules.build, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def guest(guest):
    return functools.partial(guest, language="wasm")


def expecting(value, wanted):
    return f"(if (i32.ne {value} (i32.const {wanted})) (then unreachable))"


def test_arguments_come_on_stdin(printed):
    assert printed(ECHO, entry={"a": [1]}) == '{"a": [1]}'


def test_it_has_no_folder_variable_or_memory_of_the_hosts(printed):
    body = expecting("(call $fd_prestat_get (i32.const 3) (i32.const 0))", 8)
    body += "(drop (call $environ_sizes_get (i32.const 16) (i32.const 20)))"
    body += expecting("(i32.load (i32.const 16))", 0)
    body += expecting("(call $random_get (i32.const 65530) (i32.const 16))", 21)
    body += expecting("(memory.grow (i32.const 1024))", -1)
    assert printed(module(body), memory=2**24) == ""


def test_its_clock_and_randomness_are_virtual_and_a_sleep_takes_no_time(printed):
    body = """(i64.store (i32.const 124) (i64.const 3600000000000))
      (drop (call $poll_oneoff (i32.const 100) (i32.const 200) (i32.const 1) (i32.const 8)))
      (drop (call $clock_time_get (i32.const 0) (i64.const 0) (i32.const 16)))
      (drop (call $random_get (i32.const 1024) (i32.const 64))) (call $print (i32.const 64))"""
    seconds = "(i32.wrap_i64 (i64.div_u (i64.load (i32.const 16)) (i64.const 1000000000)))"
    code = module(body + expecting(seconds, 1_700_003_600))
    assert printed(code) == printed(code) != printed(code, seed=b"other")


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (module("(loop (br 0))"), "time limit"),
        (module("", "(func $first (loop (br 0))) (start $first)"), "time limit"),
        (module("(loop (call $print (i32.const 60000)) (br 0))"), "output limit"),
        (module("(call $exit (i32.const 3))"), "status 3"),
        (module("unreachable"), "module crashed"),
        (module("(call $f)", "(func $f (call $f))"), "stack limit"),
        (module("", "(table 2000000 funcref)"), "table"),
        (bytes(wat2wasm("(module (memory 9000))")), "memory"),
        (bytes(wat2wasm("(module)")), "no _start"),
        (bytes(wat2wasm('(module (import "env" "host_call" (func)))')), "host_call"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_and_limits(run, code, said):
    assert said in run(code, timeout=0.2).error


def test_compiled_code_is_kept_private_checked_and_bounded(cache, monkeypatch):
    path = modules.compiled(ECHO)
    code, made = path.read_bytes(), path.stat().st_ino
    assert modules.compiled(ECHO).stat().st_ino == made
    assert not (cache.stat().st_mode | path.stat().st_mode) & 0o077
    path.write_bytes(b"damaged")
    assert modules.compiled(ECHO).read_bytes() == code
    monkeypatch.setattr(limits, "COMPILED_BYTES", len(code) + 100)
    assert [modules.compiled(module(""))] == [*cache.iterdir()]


def test_what_is_no_module_is_refused():
    for code, said in ((b"(module)", "binary form"), (ECHO[:-3], "does not compile: .*")):
        with pytest.raises(BadInput, match=said):
            modules.compiled(code)


@pytest.mark.parametrize("limit", [("COMPILE_SECONDS", 1), ("COMPILE_MEMORY_BYTES", 2**27)])
def test_compiling_is_bounded(monkeypatch, limit):
    monkeypatch.setattr(limits, *limit)
    modules.compiled(ECHO)
    with pytest.raises(BadInput, match="does not compile within"):
        modules.compiled(module("(loop (br_if 0 (i32.load (i32.const 0))))" * 100_000))
