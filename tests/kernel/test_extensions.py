"""JavaScript and WASI tools, registered images, skills, and the manual's examples."""

import re
from pathlib import Path

import pytest

import libos
from tests import loopback
from tests.needs import needs_bubblewrap
from tests.wasi_modules import ECHO, module

names, serve = loopback.names, loopback.serve
slow = pytest.mark.slow
GRANTS = [{"op": ["register", "code", "tool", "spawn"]}]
MODEL = {"model": "openai:none", "instructions": "Find faults."}


def example(page, language):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return re.search(rf"^```{language}\n(.*?)^```", text, re.S | re.M)[1]


def spec(kernel, pid):
    return kernel._read(pid, lambda _, state: state.spec)


@slow
def test_the_manuals_tool():
    exec(example("extending.md", "python"), {})
    with libos.Kernel() as kernel:
        assert [step.op for step in kernel.log(kernel.ps(all=True)[0].pid)] == ["register", "tool"]


@slow
async def test_the_manuals_javascript(kernel, write, folder):
    write("orders.csv", "a\nb\n")
    async with kernel.attach("a", grants=[{"op": ["code", "fs.read"]}], workspace=folder) as proc:
        ran = await proc.code(example("sandbox.md", "js"), "javascript")
    assert ran.stdout.startswith("Denied No grant")
    assert [step.parent for step in kernel.log(proc.pid)] == [None, 1, 1]


@slow
async def test_a_javascript_tool(kernel, pay, paid):
    source = "const payer = async ({amount}) => libos.call('pay', {to: 'a', amount})"
    async with kernel.attach("a", [pay], grants=GRANTS) as proc:
        tests = [{"args": {"amount": 1}, "result": "paid 1"}]
        await proc.register_tool("payer", source, language="javascript", tests=tests)
        assert await proc.call("payer", amount=2) == "paid 2"
        with pytest.raises(libos.ToolError, match="defines no function other"):
            await proc.register_tool("other", source, language="javascript")
    assert paid == [("a", 1), ("a", 2)]


@slow
@pytest.mark.parametrize(
    ("language", "source"),
    [
        ("python", "import libos; libos.memory.put('k', libos.fetch(URL).text)"),
        ("python", "import libos; m = libos.memory; m.put('j', 'hi'); m.put('k', m.get('j'))"),
        ("javascript", "libos.memory.put('j', libos.fetch(URL).text); m = libos.memory; COPY"),
    ],
)
async def test_a_guest_fetches_and_remembers(kernel, names, serve, language, source):
    server = serve()
    server.routes["/"] = lambda request: request.reply(b"hi")
    source = source.replace("URL", repr(server.url)).replace("COPY", "m.put('k', m.get('j'))")
    grants = [{"op": "code"}, {"op": "net", "target": server.url}]
    async with kernel.attach("a", grants=grants) as proc:
        assert (await proc.code(source, language)).error is None
        assert await proc.memory.get("k") == "hi"


@slow
async def test_an_agents_module_is_a_tool(kernel):
    async with kernel.attach("a", grants=GRANTS) as proc:
        await proc.register_tool("echo", ECHO, tests=[{"args": {}, "result": {}}])
        assert await proc.call("echo", a=[1, "é"]) == {"a": [1, "é"]}
        with pytest.raises(libos.ToolError, match="test 1 (.|\n)*status 3"):
            await proc.register_tool(
                "bad", module("(call $exit (i32.const 3))"), tests=[{"args": {}}]
            )
        with pytest.raises(libos.ToolError, match="does not compile"):
            await proc.register_tool("bad", ECHO[:-3])


@slow
def test_an_images_module_is_a_tool_that_children_borrow(kernel, write, folder, child):
    (folder / "echo.wasm").write_bytes(ECHO)
    write("echo.json", '{"description": "Echo.", "schema": {"type": "object", "required": ["a"]}}')
    body = """
    try:
        await proc.call("echo")
    except libos.InvalidCall:
        return (await proc.catalog())["tools"][0]["description"], await proc.call("echo", a=1)"""
    child(body, "grants: [{op: tool, target: echo}]")
    write("a.py", "async def main(proc, goal): return await proc.wait(await proc.spawn('worker'))")
    path = write("a.yaml", "program: a.py:main\ntools: [echo.wasm]\ngrants: [{op: [tool, spawn]}]")
    report = kernel.run(path)
    assert report.result == ("Echo.", {"a": 1})
    assert kernel.replay(report.children[0]).result == report.result
    write("echo.wasm", "(module)")
    with pytest.raises(libos.BadInput, match=r"a.yaml:2: tools\[0\]: echo.wasm is not"):
        kernel.run(path)


@slow
@needs_bubblewrap
def test_a_registered_image_is_spawned_by_name_and_inherited(kernel, image, child):
    child("return await proc.wait(await proc.spawn('greeter'))", "grants: [{op: [spawn, exec]}]")
    body = """
    digest = await proc.register_image("greeter", {"command": "true"})
    pids = [await proc.spawn("greeter"), await proc.spawn("worker")]
    return digest, pids[0], [await proc.wait(pid) for pid in pids]"""
    report = kernel.run(image(body, "grants: [{op: [register, spawn, exec]}]"))
    digest, pid, (first, second) = report.result
    assert first == second
    assert (spec(kernel, pid)["name"], spec(kernel, pid)["digest"]) == ("greeter", digest)


async def test_a_registered_image_is_no_operators_image(kernel, child):
    child("pass")
    async with kernel.attach("a", grants=GRANTS) as proc:
        for name, image, said in (
            ("worker", MODEL, "operator's"),
            ("other", {"program": "worker.py:main"}, "can't have `program`"),
            ("other", {**MODEL, "skills": ["."]}, "can't have `skills`"),
            ("other", {**MODEL, "name": "worker"}, "`name`"),
            ("../other", MODEL, "name is a letter"),
            ("other", {}, "exactly one of"),
        ):
            with pytest.raises(libos.Denied, match=said):
                await proc.register_image(name, image)
        digest = await proc.register_image("critic", MODEL)
        assert (await proc.catalog())["images"] == {"critic": digest}
        with pytest.raises(libos.Denied, match="can't have more than its parent"):
            await proc.spawn("critic")


def test_an_images_digest_follows_its_keys_and_code(kernel, image):
    versions = [("pass", ""), ("pass", "# Said."), ("pass", "budget: {calls: 1}"), ("return", "")]
    digests = [spec(kernel, kernel.start(image(*each)))["digest"] for each in versions]
    assert digests[0] == digests[1]
    assert len({*digests}) == 3


async def test_no_path_leaves_a_skill(kernel, write):
    skill = write("skills/greeting/SKILL.md", example("extending.md", "markdown")).parent
    outside = write("outside.txt", "private")
    for name in ("notes/a.md", ".hidden", "id_rsa"):
        write(f"skills/greeting/{name}", "text")
    (skill / "link").symlink_to(outside)
    (skill / "up").symlink_to(outside.parent)
    async with kernel.attach("a", skills=["skills"]) as proc:
        assert await proc.list_skill("greeting") == ["SKILL.md", "notes/a.md"]
        assert await proc.read_skill("greeting", "notes/a.md") == "text"
        ways_out = ("../../outside.txt", str(outside), "link", "up/outside.txt")
        for path in (*ways_out, ".hidden", "id_rsa", "notes", "missing"):
            with pytest.raises(libos.Denied, match="no file of the skill"):
                await proc.read_skill("greeting", path)
        with pytest.raises(libos.InvalidCall, match="greeting"):
            await proc.read_skill("greting")


async def test_a_rule_against_a_file_holds_in_a_skill(open_kernel, write, folder):
    write("greeting/SKILL.md", example("extending.md", "markdown"))
    write("greeting/a.key", "private")
    policy = libos.Policy.parse("rules: [{id: k, effect: deny, op: fs.read, target: '**/*.key'}]")
    async with open_kernel(policy).attach("a", skills=["greeting"], workspace=folder) as proc:
        assert await proc.list_skill("greeting") == ["SKILL.md"]
        with pytest.raises(libos.Denied):
            await proc.read_skill("greeting", "a.key")


async def test_a_skill_may_be_saved_on_windows(kernel, write):
    text = (
        "\ufeff---\r\nname: a\r\ndescription: >\r\n  Two\r\n  lines.\r\nlicense: MIT\r\n---\r\nBody"
    )
    write("a/SKILL.md", "").write_bytes(text.encode())
    async with kernel.attach("a", skills=["a"]) as proc:
        assert (await proc.catalog())["skills"] == {"a": "Two lines."}


@pytest.mark.parametrize(
    ("setting", "text", "said"),
    [
        ("a", "", "must be a list"),
        ("[b]", "", "no SKILL.md"),
        ("[a]", "Body", "SKILL.md:1: must start"),
        ("[a]", "---\nname: b\ndescription: d\n---", "SKILL.md:2: name"),
        ("[a]", "---\nname: a\ndescription:\n---", "SKILL.md:3: description"),
    ],
)
def test_a_broken_skill_is_reported_at_the_start(kernel, image, write, setting, text, said):
    write("a/SKILL.md", text)
    with pytest.raises(libos.BadInput, match=f"agent.yaml:3: skills.*{said}"):
        kernel.start(image("pass", f"skills: {setting}"))


async def test_a_skill_that_breaks_or_is_denied_is_left_out(open_kernel, write, folder):
    for name in ("fine", "broken", "denied"):
        write(f"skills/{name}/SKILL.md", f"---\nname: {name}\ndescription: It is {name}.\n---\n")
    rule = "rules: [{id: no, effect: deny, op: fs.read, target: skills/denied}]"
    kernel = open_kernel(libos.Policy.parse(rule))
    async with kernel.attach("a", skills=["skills"], workspace=folder) as proc:
        write("skills/broken/SKILL.md", "---")
        assert (await proc.catalog())["skills"] == {"fine": "It is fine."}
