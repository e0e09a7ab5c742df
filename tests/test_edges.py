"""Limits, each tried at its edge and past it, with memory and time capped.

Those of a sandbox, a server or a store are tried among the tests of that part.
"""

import json
import re
import resource
import sys
from pathlib import Path

import pytest

import libos
from libos import Action, BadInput, Denied, Policy, limits
from libos.adapters.mcp import config, wire
from libos.capabilities.commands import parts
from libos.documents import Document, read_text
from libos.kernel import images, skills
from libos.network.messages import Upload
from libos.policy.provenance import Goal
from libos.policy.tools.cases import read_cases
from tests.fuzz import gateway, requests, running
from tests.fuzz.mutations import lines_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(60)]


@pytest.fixture(autouse=True)
def capped(tmp_path, monkeypatch):
    """A test gets 1 GiB more than the interpreter has."""
    monkeypatch.chdir(tmp_path)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux":
        used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        resource.setrlimit(resource.RLIMIT_DATA, (used * limits.KIB + limits.GIB, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


def saved(text, name="file.yaml"):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def listed(item, count):
    return f"[{', '.join([item] * count)}]"


def rule(**keys):
    return Policy.parse(
        json.dumps({"rules": [{"id": "a", "effect": "permit", "op": "tool", **keys}]})
    )


def image(**keys):
    return images.parse(Document({"model": "openai:x", **keys}, "image"))


def including(count):
    names = [str(saved("", f"{n}.yaml")) for n in range(count - 1)]
    return Policy.load(saved(json.dumps({"include": names})))


def skill(name="a", description="b", body=""):
    saved(
        f"---\nname: {name}\ndescription: {description}\n---\n".ljust(len(body)),
        f"s/{name}/SKILL.md",
    )
    return "s"


FILES = {
    "DOCUMENT_BYTES": lambda n: read_text(saved("#" * n)),
    "DOCUMENT_DEPTH": lambda n: Document("[" * n + "a" + "]" * n, "file"),
    "POLICY_FILES": including,
    "POLICY_WATCHED": lambda n: Policy.parse(f"labels: {{a: {listed('{op: ask}', n)}}}"),
    "PATTERN_CHARS": lambda n: rule(
        target="*" * n, args={"a": {"regex": "a" * n}}, when="true".center(n)
    ),
    "CASE_STEPS": lambda n: read_cases(
        saved(f"cases: [{{op: ask, target: a, expect: deny, repeat: {n}}}]"), Policy.permissive()
    ),
    "PRIORITY_RANGE": lambda n: image(priority=-n),
    "WEIGHT_RANGE": lambda n: image(weight=n),
    "PRICE_USD": lambda n: image(prices={"openai:x": {"input": n, "output": 1}}),
    "LEAST_WINDOW": lambda n: image(window=2 * limits.LEAST_WINDOW - n),
    "SKILLS": lambda n: skills.discover({skill(f"a{at}") for at in range(n)}),
    "SKILL_DESCRIPTION_CHARS": lambda n: skills.discover([skill(description="b" * n)]),
    "SKILL_FILE_BYTES": lambda n: skills.discover([skill(body=" " * n)]),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_loads_up_to_a_limit(name):
    FILES[name](most := getattr(limits, name))
    with pytest.raises(BadInput):
        FILES[name](most + 1)


def doubling(first, levels):
    pairs = (f"  - &a{n + 1} [*a{n}, *a{n}]\n" for n in range(levels))
    return f"name:\n  - &a0 {first}\n{''.join(pairs)}"


BOMBS = {
    "values": (lambda: doubling("a", 25), "values, counting aliases"),
    "letters": (lambda: doubling("a" * 100_000, 10), "letters, counting aliases"),
    "keys": (lambda: doubling(f"{{? {'a' * 100_000} : 1}}", 10), "letters, counting aliases"),
    "merges": (
        lambda: f"a: &a {{b: {listed('c', 999)}}}\nd: {{<<: {listed('*a', 999)}}}",
        "aliases",
    ),
    "brackets": (lambda: "[" * 1_000_000, "nest"),
    "JSON": (lambda: '{"a": ' * 200_000, "nest"),
    "dashes": (lambda: "- " * 1_000_000, "nest"),
}
READERS = {
    "policy": Policy.load,
    "image": images.Loaded.read,
    "cases": lambda path: read_cases(path, Policy.permissive()),
    "servers": config.read,
}


@pytest.mark.parametrize(("bomb", "reader"), [*zip(BOMBS, [*READERS] * 2, strict=False)])
def test_a_bomb_is_refused(bomb, reader):
    make, why = BOMBS[bomb]
    with pytest.raises(BadInput, match=rf"file\.yaml:\d+: .*{why}"):
        READERS[reader](saved(make()))


@pytest.mark.parametrize("reader", READERS)
def test_only_so_many_problems_are_listed(reader):
    keys = "".join(f"key{n}: 1\n" for n in range(1000))
    with pytest.raises(BadInput, match="Only 100 problems") as caught:
        READERS[reader](saved(f"cases: [{{op: ask, target: a, expect: deny}}]\n{keys}"))
    assert str(caught.value).count("\n") == limits.DOCUMENT_PROBLEMS


@pytest.mark.parametrize(
    ("name", "text"),
    [("DOCUMENT_NODES", listed("a", 100)), ("POLICY_RULES", f"rules: {listed('{}', 101)}")],
)
def test_a_limit_that_takes_seconds_to_reach_holds_when_lowered(name, text, monkeypatch):
    monkeypatch.setattr(limits, name, 100)
    with pytest.raises(BadInput, match=r"100 (values|rules)"):
        Policy.parse(text)


def test_a_condition_that_costs_too_much_permits_nothing():
    def verdict(items):
        return policy.decide(Action("tool", "t", {"a": items})).verdict

    policy = rule(when="args.a.all(x, x != 'b')")
    assert verdict(["a"] * (limits.WHEN_TURNS - 1)) == "permit"
    assert verdict(["a"] * (limits.WHEN_TURNS + 1)) == "deny"
    assert verdict(["a" * (limits.WHEN_WORK // 1000**2 // 2)] * 1000) == "permit"
    assert verdict(["a" * (limits.WHEN_WORK // 1000**2)] * 1000) == "deny"
    with pytest.raises(BadInput, match="too many loops"):
        rule(when="size(args.a" + "".join(f".map(x{n}, x{n} + x{n})" for n in range(17)) + ") > 0")


def test_only_whole_words_at_the_start_of_a_huge_goal_are_trusted():
    goal = Goal("ann".ljust(limits.GOAL_CHARS - 3) + "bobby carl" + " x" * 10**7)
    assert [goal.names(it) for it in ("ann", "bob", "bobby", "carl")] == [True, False, False, False]


LINES = {
    "COMMAND_CHARS": lambda n: "a" * n,
    "COMMAND_PARTS": lambda n: ";".join(f"a{at}" for at in range(n)),
    "COMMAND_DEPTH": lambda n: "( " * (n - 1) + "a" + ")" * (n - 1),
    "COMMAND_OPTION_WORDS": lambda n: "env" + " -i" * (n - 1) + " a",
    "COMMAND_STEPS": lambda n: "a" + " b" * (n // 50 if n == limits.COMMAND_STEPS else n // 2 - 9),
}


@pytest.mark.parametrize("name", LINES)
def test_past_a_limit_a_line_is_unknown(name):
    lines = (LINES[name](getattr(limits, name) + more) for more in (0, 1))
    assert [any(it.unknown for it, _ in parts(line, {})) for line in lines] == [False, True]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


async def recurse(proc, depth):
    @libos.tool(effect="read")
    async def deeper(left: int) -> None:
        if left:
            await proc.call("deeper", left=left - 1)

    await proc.guard(deeper)(depth)


async def through_links(proc, count):
    """The workspace has the links."""
    await proc.fs.read(f"link{count}")


def quarantined(proc, schema):
    return proc.spawn({"command": "true"}, "", quarantine=schema)


CALLS = {
    "PATH_BYTES": lambda proc, n: proc.fs.write(("a" * 99 + "/") * 40 + "b" * (n - 4000), ""),
    "NAME_BYTES": lambda proc, n: proc.fs.write("a" * n, ""),
    "FOLDER_DEPTH": lambda proc, n: proc.fs.write("a/" * (n - 1) + "b", ""),
    "LINK_HOPS": through_links,
    "KEY_CHARS": lambda proc, n: proc.memory.put("a/" + "b" * (n - 2), 1),
    "QUERY_WORDS": lambda proc, n: proc.memory.search("a " * n),
    "QUERY_CHARS": lambda proc, n: proc.memory.search("a" * n),
    "PAGE_ENTRIES": lambda proc, n: proc.memory.list(limit=n),
    "VALUE_DEPTH": lambda proc, n: proc.call("keep", value=nested(n - 1)),
    "CALL_DEPTH": recurse,
    "SPAWN_GRANTS": lambda proc, n: proc.restrict([{"op": "tool"}] * n),
    "ASKED_REGEXES": lambda proc, n: proc.restrict(
        [{"op": "tool", "args": {"a": {"regex": ["a"] * n}}}]
    ),
    "ASKED_CHARS": lambda proc, n: proc.restrict([{"op": "tool", "args": {"a": "b" * (n - 35)}}]),
}


def keep(value: list) -> None:
    pass


@pytest.mark.parametrize("name", CALLS)
async def test_a_call_is_made_up_to_a_limit(name, tmp_path):
    saved("", "link0")
    for n in range(limits.LINK_HOPS + 1):
        Path(f"link{n + 1}").symlink_to(f"link{n}")
    grants = [{"op": ["tool", "fs.read", "fs.write", "memory.read", "memory.write"]}]
    async with (
        libos.Kernel() as kernel,
        kernel.attach("edge", [keep], grants=grants, workspace=tmp_path) as proc,
    ):
        await CALLS[name](proc, most := getattr(limits, name))
        with pytest.raises((Denied, ValueError, libos.ToolError)):
            await CALLS[name](proc, most + 1)


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda proc: proc.memory.put("a", "b" * limits.OBJECT_BYTES), "Split it"),
        (lambda proc: proc.code("", timeout=limits.CODE_MAX_SECONDS + 1), "timeout"),
        (
            lambda proc: proc.exec("true", timeout=limits.EXEC_SECONDS * limits.EXEC_RAISE + 1),
            "at most",
        ),
        (lambda proc: proc.spawn({"command": "a" * limits.ASKED_CHARS}, ""), "Shorten it"),
        (
            lambda proc: quarantined(proc, {"enum": [*range(limits.QUARANTINE_CHOICES + 1)]}),
            "choices",
        ),
        (
            lambda proc: quarantined(
                proc,
                {
                    "type": "object",
                    "properties": {
                        f"a{n}": {"type": "boolean"} for n in range(limits.QUARANTINE_FIELDS + 1)
                    },
                },
            ),
            "fields",
        ),
    ],
)
async def test_a_call_past_a_limit_is_refused(call, why, tmp_path):
    grants = [{"op": ["code", "exec", "spawn"]}]
    async with (
        libos.Kernel() as kernel,
        kernel.attach("edge", grants=grants, workspace=tmp_path) as proc,
    ):
        with pytest.raises((Denied, ValueError), match=why):
            await call(proc)


def posted(size, header=""):
    head = f"POST http://example.com/ HTTP/1.1\r\nHost: a\r\nA: b{header}\r\nContent-Length: {size}"
    return requests.requests(f"{head}\r\n\r\n".encode() + bytes(size), False, limits.KIB * 16)


def test_the_proxy_bounds_a_request(monkeypatch):
    assert posted(0, "b" * (limits.HTTP_HEAD_BYTES - 100))
    assert not posted(0, "b" * 2 * limits.HTTP_HEAD_BYTES)
    assert isinstance(posted(limits.PROXY_RECORDED_BYTES)[0].body, bytes)
    assert isinstance(posted(limits.PROXY_RECORDED_BYTES + 1)[0].body, Upload)
    monkeypatch.setattr(limits, "PROXY_UPLOAD_BYTES", 100)
    assert posted(100) and not posted(101)


def test_a_message_is_nested_up_to_a_limit():
    def passed(depth):
        raw = b'{"jsonrpc":"2.0","method":"x","x":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"
        return wire.dump(wire.parse(raw)) == raw

    assert passed(limits.MCP_DEPTH)
    for depth in (limits.MCP_DEPTH + 1, 990, 1_000_000):
        with pytest.raises(wire.Fault):
            passed(depth)


def test_the_gateway_bounds_what_a_server_lists_and_asks(tmp_path):
    def answer(method, *results):
        script = check(
            lines_of(*({"next": {"result": it}} for it in results), gateway.ask(1, method))
        )
        return script.received[-1].decode()

    tools = [{"name": f"t{n}"} for n in range(limits.MCP_TOOLS + 1)]
    asks = {str(n): {"method": "ping"} for n in range(limits.MCP_SERVER_REQUESTS + 1)}
    with running.prepared(gateway, tmp_path) as check:
        assert "over 2000 tools" in answer("tools/list", {"tools": tools})
        assert "more than 100 pages" in answer(
            "tools/list", *[{"nextCursor": "a"}] * limits.MCP_PAGES
        )
        assert "over 64 things" in answer("x", {"inputRequests": asks})
