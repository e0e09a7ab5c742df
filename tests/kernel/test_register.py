import pytest

import libos

pytestmark = pytest.mark.slow
GRANTS = [{"op": ["register", "code", "tool"]}]
DOUBLE = "def double(n):\n    return 2 * n"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TESTS = [{"args": {"n": 2}, "result": 4}]
REGISTER = f"await proc.register_tool('double', {DOUBLE!r}, schema={SCHEMA}, tests={TESTS})"
PAYER = "import libos\ndef payer(amount):\n    return libos.call('pay', to='a', amount=amount)"


@pytest.fixture
async def proc(kernel, pay):
    async with kernel.attach("a", [pay], grants=GRANTS) as proc:
        yield proc


def digests(kernel, pid):
    journal = kernel._journal()
    leaves = [leaf for _, leaf in journal.read(journal.chain, pid)]
    return [leaf["registered"] for leaf in leaves if "registered" in leaf]


async def test_a_tool_is_tested_listed_checked_and_run(kernel):
    grants = [{"op": "register"}, {"op": "code"}, {"op": "tool", "target": "double"}]
    async with kernel.attach("a", grants=grants) as proc:
        digest = await proc.register_tool(
            "double", DOUBLE, schema=SCHEMA, tests=TESTS, description="Twice n."
        )
        assert await proc.call("double", n=21) == proc.call_sync("double", n=21) == 42
        with pytest.raises(
            libos.InvalidCall, match="don't fit double: args.n: '21' is not of type"
        ):
            await proc.call("double", n="21")
        listed = {"name": "double", "description": "Twice n.", "parameters": SCHEMA}
        assert (await proc.catalog())["tools"] == [listed]
    assert digests(kernel, proc.pid) == [digest] * 4


@pytest.mark.parametrize(
    ("source", "tests", "said"),
    [
        ("def double(n): return 4", [*TESTS, {"args": {"n": 3}, "result": 6}], "test 2 .*4, not 6"),
        ("def double(n):\n 1 / 0", [{"name": "two", **TESTS[0]}], r"(?s)\(two\).*line 2.*Zero"),
        ("def double(n): return True", [{"args": {"n": 1}, "result": 1}], "True, not 1"),
        ("def double(n): raise SystemExit", TESTS, "exited without returning"),
        (DOUBLE, [{"args": {}}], "'n' is a required"),
        ("def other(): pass", [], "defines no function double"),
        ("def double(", [], "SyntaxError"),
    ],
)
async def test_a_tool_that_fails_its_tests_is_not_registered(proc, source, tests, said):
    with pytest.raises(libos.ToolError, match=said):
        await proc.register_tool("double", source, schema=SCHEMA, tests=tests)
    with pytest.raises(libos.Denied, match="No grant"):
        await proc.call("double", n=1)


@pytest.mark.parametrize(
    "wrong",
    [
        {"name": "server/tool"},
        {"source": 1},
        {"source": b"text"},
        {"language": "cobol"},
        {"tests": [{"args": {}, "expected": 1}]},
        {"grants": [{"op": "tool", "uses": 1}]},
        {"grants": [{"op": "nothing"}]},
        {"schema": {"type": "string"}},
        {"schema": {"type": "object", "required": 1}},
    ],
)
async def test_a_malformed_tool_is_refused(proc, wrong):
    with pytest.raises(libos.InvalidCall):
        await proc.register_tool(**{"name": "double", "source": DOUBLE} | wrong)


async def test_every_call_has_a_fresh_instance_and_an_error_keeps_its_kind(proc):
    source = "seen = []\ndef count(by):\n    seen.append(1 / by)\n    return len(seen)"
    await proc.register_tool("count", source)
    assert [await proc.call("count", by=1) for _ in range(2)] == [1, 1]
    with pytest.raises(libos.ToolError) as caught:
        await proc.call("count", by=0)
    assert caught.value.kind == "ZeroDivisionError"


@pytest.mark.parametrize("kept", [["tool"], ["code"]])
async def test_calling_needs_both_tool_and_code(proc, kept):
    await proc.register_tool("double", DOUBLE)
    await proc.restrict([{"op": kept}])
    with pytest.raises(libos.Denied, match="No grant"):
        await proc.call("double", n=1)
    assert "double" not in [tool["name"] for tool in (await proc.catalog())["tools"]]


async def test_registering_needs_code(kernel):
    async with kernel.attach("a", grants=[{"op": ["register", "tool"]}]) as proc:
        with pytest.raises(libos.Denied, match="No grant allows this code"):
            await proc.register_tool("double", DOUBLE)


async def test_no_name_is_shadowed(open_kernel, pay):
    rule = "{id: m, effect: permit, op: tool, target: [mail, ours]}"
    kernel = open_kernel(libos.Policy.parse(f"default: permit\nrules: [{rule}]"))
    grants = [*GRANTS, {"op": "tool", "target": "wire", "uses": 1}]
    grants.append({"op": "register", "target": "ours"})
    async with kernel.attach("a", [pay], grants=grants) as proc:
        for name in ("pay", "PAY", "read_file", "register_tool", "mail", "wire"):
            with pytest.raises(libos.Denied, match="Choose another"):
                await proc.register_tool(name, f"def {name}(): pass")
        assert await proc.register_tool("ours", "def ours(): pass")


async def test_its_own_grants_narrow_it_and_the_tools_that_it_calls(kernel, pay, paid, write):
    write("open/a", "word")
    folder = write("closed/b", "word").parent.parent
    grants = [*GRANTS, {"op": "fs.read"}]
    async with kernel.attach("a", [pay], grants=grants, workspace=folder) as proc:
        await proc.register_tool("payer", PAYER)
        own = [{"op": "code"}, {"op": "tool", "target": "payer"}]
        own += [{"op": "tool", "target": "pay", "args": {"amount": {"le": 5}}}]
        own += [{"op": "fs.read", "target": "open/**"}, {"op": "fs.write"}]
        await proc.register_tool("do", "import libos\ndef do(it): return eval(it)", grants=own)
        assert await proc.call("do", it="libos.call('payer', amount=5)") == "paid 5"
        assert len(await proc.call("do", it="libos.fs.search('word', 'open')")) == 1
        for it in (
            "libos.call('pay', to='a', amount=6)",
            "libos.call('payer', amount=6)",
            "libos.fs.read('closed/b')",
            "libos.fs.search('word')",
        ):
            with pytest.raises(libos.ToolError, match="No grant of the tool do"):
                await proc.call("do", it=it)
        with pytest.raises(libos.ToolError, match="No grant allows this fs.write"):
            await proc.call("do", it="libos.fs.write('x', '')")
    assert paid == [("a", 5)]


def test_it_survives_resume_fork_and_replay(careful, image, ledger):
    body = f"""
    {REGISTER}
    await proc.register_tool("payer", {PAYER!r})
    await proc.checkpoint("both")
    return await proc.call("payer", amount=500), await proc.call("double", n=21)"""
    report = careful.run(image(body, f"grants: {GRANTS}"))
    assert (report.state, ledger()) == ("waiting", [])
    assert [step.parent for step in careful.log(report.pid)][-2:] == [None, 4]
    careful.approve(report.requests[0].id)
    assert careful.resume(report.pid).result == ("paid 500", 42)
    assert careful.replay(report.pid).result == ("paid 500", 42)
    fork = careful.fork(report.pid, at="both")
    careful.approve(careful.resume(fork).requests[0].id)
    assert careful.resume(fork).result == ("paid 500", 42)
    assert len(ledger()) == 2


async def test_a_session_keeps_it_and_an_open_call_keeps_its_version(careful, open_kernel, pay):
    options = {"grants": GRANTS, "session": True, "on_defer": "raise"}
    async with careful.attach("a", [pay], **options) as proc:
        await proc.register_tool("payer", PAYER)
        with pytest.raises(libos.Deferred) as caught:
            await proc.call("payer", amount=500)
        await proc.register_tool("payer", "def payer(amount): return 'new'")
    careful.approve(caught.value.id)
    async with open_kernel().attach("a", [pay], **options) as proc:
        assert [await proc.call("payer", amount=500) for _ in range(2)] == ["paid 500", "new"]


def test_a_child_inherits_what_it_is_granted(kernel, image, child):
    child("""
    await proc.sleep(0.7)
    names = [tool["name"] for tool in (await proc.catalog())["tools"]]
    return names, await proc.call("double", n=4)""")
    body = f"""
    {REGISTER}
    await proc.register_tool("payer", {PAYER!r})
    grants = [{{"op": "code"}}, {{"op": "tool", "target": "double"}}]
    return await proc.wait(await proc.spawn("worker", grants=grants))"""
    report = kernel.run(image(body, "grants: [{op: [register, code, tool, spawn]}]"))
    assert report.result == (["double"], 8)


async def test_its_own_grants_hold_inside_a_host_tool_too(kernel, pay, paid):
    async def relay(proc: libos.Process):
        await proc.keyed("k").call("pay", to="a", amount=1)

    source = "import libos\ndef go():\n    return libos.call('relay')"
    async with kernel.attach("a", [pay, relay], grants=GRANTS) as proc:
        only = [{"op": "tool", "target": "relay"}]
        await proc.register_tool("go", source, schema={"type": "object"}, tests=[], grants=only)
        with pytest.raises(libos.ToolError, match="No grant of the tool go"):
            await proc.call("go")
    assert paid == []
