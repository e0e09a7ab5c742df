import functools
import math

import pytest

from libos.errors import Denied

pytestmark = pytest.mark.slow


@pytest.fixture
def guest(guest):
    return functools.partial(guest, language="javascript")


def test_output_is_collected_and_none_reaches_the_host(run, capfd):
    result = run("console.log(await Promise.resolve('é'), {a: [1n]}, null); console.error(1)")
    assert result[:4] == (True, 'é {"a":["1"]} null\n', "1\n", None)
    assert capfd.readouterr() == ("", "")


def test_each_run_is_fresh(printed):
    source = "console.log(typeof kept); globalThis.kept = 1"
    assert printed(source) == printed(source) == "undefined\n"


def test_time_and_randomness_follow_from_the_start_and_the_seed(printed):
    source = "console.log(new Date().toString(), Math.random(), performance.now())"
    assert printed(source) == printed(source)
    assert printed(source).startswith("Tue Nov 14 2023 22:13:20 GMT+0000")
    random = "console.log(Math.random())"
    assert printed(random) != printed(random, seed=b"other")


@pytest.mark.parametrize(
    ("source", "options", "said"),
    [
        ("\nnull.x", {}, "<code>:2"),
        ("throw new RangeError('far')", {}, "RangeError: far"),
        ("throw 3", {}, "Uncaught 3"),
        ("let = = 1", {}, "SyntaxError"),
        ("await new Promise(() => {})", {}, "awaits what never comes"),
        ("await import('os')", {}, "os"),
        ("for (;;);", {"timeout": 0.1}, "time limit"),
        ("for (;;) await 0", {"timeout": 0.1}, "time limit"),
        ("/(a+)+b/.test('a'.repeat(60))", {"timeout": 0.1}, "time limit"),
        ("for (;;) try { libos.ask('') } catch {}", {"timeout": 0.1}, "time limit"),
        ("for (;;) console.log('x'.repeat(999))", {"output": 5000}, "output limit"),
        ("for (const a = [];;) a.push(new Uint8Array(1e6))", {"memory": 2**25}, "memory limit"),
        ("(function f() { f() })()", {}, "stack"),
    ],
)
def test_errors_and_limits(run, printed, source, options, said):
    result = run(source, lambda *_: None, **options)
    assert said in result.error
    assert not result.ok
    assert printed("console.log(1)") == "1\n"


def test_values_cross_both_ways(printed):
    sent, value = [], [b"\0\xff", -(2**70), math.inf, {"$": 1}, {"b": None, "a": 1.5}, "é\0"]

    def syscall(name, args):
        sent.append((name, args))
        return value

    printed("libos.call('echo', {it: libos.fs.read('x')})", syscall)
    assert sent == [("fs.read", {"path": "x"}), ("call", {"name": "echo", "args": {"it": value}})]


def test_a_refusal_can_be_caught(printed):
    def syscall(name, args):
        raise Denied("No.", ["rule"])

    source = "try { libos.ask('?') } catch (e) { console.log(e.name, e.message, e.rules) }"
    assert printed(source, syscall) == 'Denied No. ["rule"]\n'
