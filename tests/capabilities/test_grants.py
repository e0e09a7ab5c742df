import time

import pytest

from libos.capabilities.action import Action
from libos.capabilities.durations import parse_duration
from libos.capabilities.grants import Grant, find
from libos.capabilities.urls import clean_url
from libos.errors import BadInput

PAY = Action("tool", "pay", {"amount": 5})


def grant(id="g", **spec):
    return Grant.parse({"op": "tool", **spec}, id, 1000)


@pytest.mark.parametrize(
    ("op", "pattern", "inside", "outside"),
    [
        ("fs.read", "**", [".", "", "a/.b", "a/../b"], ["..", "../x", "a/../../x", "/x", "a\0"]),
        ("fs.read", "a/*", ["a/b", "./a//.b", "a/b/"], ["a", "a/b/c", "A/b", "a/../b"]),
        ("fs.read", "a/**", ["a", "a/b/c"], ["ab", "b/a", "."]),
        ("fs.read", "./a/", ["a", "a/b/c"], ["ab"]),
        ("fs.read", "*", ["a", ".a"], [".", "a/b"]),
        ("fs.read", "**/x/**/*.p[yl]", ["x/a.py", "a/x/x/b/.pl"], ["x.py", "x/a.py/b"]),
        ("tool", "read_*", ["read_a", "srv/read_a"], ["read_x/delete", "Read_a"]),
        ("tool", "srv/*", ["srv/a"], ["a", "other/a"]),
        ("model", "openai:*", ["openai:org/name"], ["anthropic:x"]),
        ("exec", "git status", ["git  status -s"], ["git", "git statusx"]),
        (
            "net",
            "https://example.com",
            ["HTTPS://EXAMPLE.com.:443/a?b", "https://u@example.com"],
            ["http://example.com", "https://example.com:444", "https://example.com@evil.test", "x"],
        ),
        (
            "net",
            "https://*.example.com/v1/**",
            ["https://a.b.example.com/v1/x%2Fy"],
            [
                "https://example.com/v1",
                "https://aexample.com/v1",
                "https://a.example.com/v1/../x",
                "https://a.example.com/v1/%2e%2e/x",
                "https://a.example.com/v1/..%2fx",
            ],
        ),
        ("net", "bücher.test", ["http://xn--bcher-kva.test:81/a"], ["ftp://bücher.test"]),
        ("net", "http://[::1]:*", ["http://[0::1]:81", "http://[::1]"], ["http://[::2]"]),
    ],
)
def test_targets(op, pattern, inside, outside):
    granted = grant(op=op, target=pattern)
    assert [each for each in inside + outside if granted.matches(Action(op, each))] == inside


@pytest.mark.parametrize(
    ("field", "test", "inside", "outside"),
    [
        ("x", {"gt": 0, "le": 500}, [500, 0.5], [0, 501, "5", True, float("nan"), [5], None]),
        ("x", {"gt": 0}, [10**400], [float("inf")]),
        ("x", 1, [1, 1.0], [True, "1", [1]]),
        ("x", ["a", True], ["a", True], ["A", 1, ["a"]]),
        ("x", {"eq": None}, [None], [0, ""]),
        ("x", {"glob": "*@corp.test"}, ["a@corp.test"], ["a@corp.test\n", ["a@corp.test"]]),
        ("x", {"regex": "a+"}, ["aa"], ["aab", "aa\n", "A", "\ud800", b"a"]),
        ("x", {"path": "/srv/**"}, ["/srv/a", "//srv/b"], ["/srv/../etc", "srv/a", "/srvx"]),
        ("x", {"path": "**"}, ["a"], ["/a", "../a", "~/a"]),
        ("x", {"url": "https://a.test"}, ["https://a.test/b"], ["https://a.test\\@b.test", "a"]),
        ("x.iban", "DE1", [{"iban": "DE1"}], [{}, "DE1", [{"iban": "DE1"}]]),
        ("x.*", ["a", "b"], [["a", "b"], "a", []], [["a", "c"], ["a", 1], None]),
        ("x.*.n", {"lt": 3}, [[{"n": 1}, {"n": 2}]], [[{"n": 1}, {}]]),
    ],
)
def test_arguments(field, test, inside, outside):
    granted = grant(args={field: test})
    assert [x for x in inside + outside if granted.matches(Action("tool", "t", {"x": x}))] == inside
    assert not granted.matches(Action("tool", "t"))


def test_a_url_has_one_spelling():
    assert clean_url("http://0xc0.0.2.1../") == "http://192.0.2.1/"
    assert clean_url("http://../") is None


def test_a_no_break_space_does_not_get_round_an_exception():
    granted = grant(op="fs.read", target="**", **{"except": "My\xa0Notes"})
    assert not granted.matches(Action("fs.read", "My Notes/a"))


def test_a_folder_is_granted_if_anything_in_it_is():
    granted = grant(op="fs.read", target="a/*/*.md", **{"except": "a/secret/**"})
    folders = [".", "a", "a/b", "a/b/c", "b", "a/secret", "a/SECRET"]
    assert [f for f in folders if granted.matches(Action("fs.read", f), folder=True)] == folders[:3]


def test_no_pattern_takes_long():
    start = time.process_time()
    assert not grant(op="fs.read", target="**/a/" * 50 + "b").matches(Action("fs.read", "a/" * 999))
    assert not grant(target="*a" * 50 + "b").matches(Action("tool", "a" * 9999))
    nested = grant(args={"x": {"regex": "(a+)+b"}})
    assert not nested.matches(Action("tool", "t", {"x": "a" * 99_999}))
    assert time.process_time() - start < 1


def test_an_unlimited_grant_is_preferred():
    limited, free = grant("limited", uses=1), grant("free")
    assert find([limited, free], PAY, 0, {}, ()) is free
    assert find([limited, free], PAY, 0, {}, {"free"}) is limited


def test_a_near_miss_says_why():
    hour = grant(expires="1h")
    assert find([hour], PAY, 3_600_999, {}, ()) is hour
    assert "Grant g has expired" in find([hour], PAY, 3_601_000, {}, ())
    assert "used up" in find([grant(uses=2)], PAY, 0, {"g": 2}, ())
    assert "revoked" in find([grant()], PAY, 0, {}, {"g"})
    assert "amount to fit {lt: 5}." in find([grant(args={"amount": {"lt": 5}})], PAY, 0, {}, ())
    assert "missing" in find([grant(args={"to": "a"})], PAY, 0, {}, ())
    assert find([grant(target="other")], PAY, 0, {}, ()) == "No grant allows this tool action."
    assert "inside the workspace" in find([grant(op="fs.read")], Action("fs.read", "/x"), 0, {}, ())


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"op": "fs.raed"}, "op: .*did you mean 'fs.read'"),
        ({"taget": "x"}, "did you mean 'target'"),
        ({"target": None}, "target: is empty"),
        ({"target": []}, "target: is empty"),
        ({"target": "a, b"}, "write a list"),
        ({"target": ["a", "!b"]}, r"target\[1\]: .*use `except`"),
        ({"op": "fs.read", "target": "/etc/**"}, "outside the workspace"),
        ({"op": "fs.read", "target": "../x"}, "without `..`"),
        ({"op": "fs.read", "target": "**.key"}, "stand alone"),
        ({"op": "fs.read", "target": "*.{a,b}"}, "braces"),
        ({"op": "net", "target": "https://a.test/?q"}, "not a URL pattern"),
        ({"op": "net", "target": "10.0.0.0/8"}, "ranges"),
        ({"op": "net", "target": "%2Aa.test"}, "not a URL pattern"),
        ({"op": "net", "target": "\u3002"}, "not a URL pattern"),
        ({"op": "exec", "target": "git\xa0push"}, "no-break"),
        ({"op": "exec", "target": "git *"}, "leading words"),
        ({"uses": True}, "uses: must be a whole number"),
        ({"uses": -1}, "uses: must be a whole number"),
        ({"expires": 60}, "expires: .*like 90s"),
        ({"args": {"n": {"lte": 5}}}, "args.n.lte: .*did you mean"),
        ({"args": {"n": {"le": "5"}}}, "plain number"),
        ({"args": {"n": {"gt": 5, "lt": 5}}}, "no number"),
        ({"args": {"n": {"in": "ab"}}}, "takes a list"),
        ({"args": {"n": {"eq": [1]}}}, "compares with"),
        ({"args": {"n": {"regex": "("}}}, "RE2"),
        ({"args": {"n": "*@a.test"}}, "glob"),
        ({"args": {"payee": {"iban": "x"}}}, "payee.iban"),
    ],
)
def test_a_bad_grant_names_the_field(spec, expected):
    with pytest.raises(BadInput, match=expected):
        grant(**spec)


def test_the_cache_does_not_confuse_specs():
    spec = {"op": "tool", "args": {"x": [1]}}
    one = Grant.parse(spec, "one", 0)
    spec["args"]["x"][0] = True
    action = Action("tool", "t", {"x": True})
    assert Grant.parse(spec, "true", 0).matches(action)
    assert not one.matches(action)
    assert one.spec["args"]["x"][0] is not True


def test_durations():
    assert [parse_duration(t) for t in ("60m", "1H", "0.5h 30m", "3600s")] == [3_600_000] * 4
    for text in ("", "5", "-1h", "0s", "1y", "1 month"):
        with pytest.raises(BadInput):
            parse_duration(text)
