"""A learned policy lets its runs pass again, and not much else."""

import os
from pathlib import Path
from random import Random

import pytest

import libos
from libos import Action
from tests.needs import needs_bubblewrap

pytestmark = pytest.mark.slow
OLD = """\
default: permit
rules:
  - {id: big, effect: defer, op: tool, target: pay, args: {amount: {gt: 100}}}
  - {id: push, effect: defer, op: exec, target: git push}
  - {id: force, effect: deny, op: exec, target: git log -p}
  - {id: closed, effect: deny, op: tool, target: pay, args: {to: old}}
  - {id: private, effect: deny, op: fs.read, target: [docs/private.md, hr]}
  - {id: plans, effect: defer, op: fs.read, target: plans.txt}
"""
EVERYTHING = [{"op": ["tool", "exec", "net", "fs.read", "fs.write", "spawn"]}]
EVERYTHING += [{"op": ["memory.read", "memory.write"]}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def learned(*actions, approve=True):
    """From a real run, in which nothing is carried out."""
    from libos.kernel.observed import learn_policy

    with libos.Kernel(libos.Policy.parse(OLD)) as kernel:
        with kernel.attach("agent", grants=EVERYTHING, on_defer="raise") as proc:
            for at, action in enumerate(actions):
                for _ in range(2):
                    try:
                        proc.sync(proc.keyed(str(at)).perform(action, lambda _: None))
                    except libos.Deferred:
                        [request] = kernel.approvals()
                        (kernel.approve if approve else kernel.reject)(request.id)
                    except libos.Denied:
                        pass
        text, notes = learn_policy(kernel, [proc.pid])
        policy = libos.Policy.parse(text)
        changed = {(it.was, it.now) for it in kernel.what_if(proc.pid, policy)}
    return policy, changed, notes


def verdicts(policy, *actions):
    return [policy.decide(action).verdict for action in actions]


def pay(to, amount, **more):
    return Action("tool", "pay", {"to": to, "amount": amount, **more})


def read(path):
    return Action("fs.read", path, {"do": "read"})


def run(line):
    return Action("exec", line)


def test_tools_keep_their_values_bounds_and_approvals():
    calls = pay("ann", 20), pay("bob", 80), pay("ann", 250), pay("old", 5)
    policy, changed, notes = learned(*calls)
    assert (changed, notes) == (set(), [])
    assert verdicts(policy, *calls, pay("bob", 5)) == ["permit"] * 2 + ["defer", "deny", "permit"]
    unlike = pay("eve", 20), pay("ann", 5000), pay("ann", -1), Action("tool", "wipe")
    assert verdicts(policy, *unlike, pay("ann", 20, also="eve")) == ["deny"] * 4 + ["defer"]


def test_what_was_rejected_is_not_learned():
    policy, changed, _ = learned(pay("ann", 20), pay("ann", 250), run("git push"), approve=False)
    assert changed == {("defer", "deny")}
    assert verdicts(policy, pay("ann", 250), run("git push")) == ["deny"] * 2


def test_a_refused_value_stays_out_where_there_are_too_many_to_list():
    names = ["ann", "bob", "cy", "di", "ed", "flo", "gus", "hal", "ida", "jo"]
    policy, changed, _ = learned(*(pay(name, 5) for name in names), pay("old", 5))
    assert changed == set()
    assert verdicts(policy, pay("kim", 5), pay("old", 5)) == ["permit", "deny"]


def test_many_values_keep_their_form():
    def mail(to, order="A-1"):
        return Action("tool", "mail", {"to": [to], "order": order})

    policy, changed, _ = learned(*(mail(f"{'x' * n}@example.com", f"A-{n}") for n in range(1, 12)))
    assert changed == set()
    tried = (
        mail("new@example.com", "A-77"),
        mail("a@evil.test,b@example.com"),
        mail("a@exampleXcom"),
    )
    assert verdicts(policy, *tried, mail("x@example.com", "*")) == ["permit", *["deny"] * 3]


def test_paths_and_urls_widen_only_on_evidence():
    def get(url, method="GET"):
        return Action("net", url, {"method": method})

    docs = [read(f"docs/{name}.md") for name in ("a", "b", "c", "private")]
    urls = [get(f"https://api.example.com/v1/items/{n}?page=2") for n in range(3)]
    policy, changed, _ = learned(*docs, read("src/a.py"), read("README.md"), *urls)
    assert changed == set()
    assert verdicts(policy, read("docs/d.md"), get(f"{urls[0].target[:-8]}9")) == ["permit"] * 2
    unlike = [*map(read, ("docs/private.md", "docs/a.key", "src/b.py", "LICENSE"))]
    unlike += get("https://api.example.com/admin"), get(urls[0].target, "POST")
    unlike += get("https://example.com/v1/items/1"), Action("fs.write", "docs/a.md")
    assert set(verdicts(policy, *unlike)) == {"deny"}


def test_no_interpreter_is_granted_outright():
    lines = ["python a.py", "python b.py", "python c.py", "python -m pytest -q", "git status"]
    lines += ["python -c 'print(1)'", "bash build.sh", "make", "sed -i s/a/b/ f", "git log"]
    lines += ["cd src && ls -l | wc -l", "uv run pytest", "git diff", "python -W ignore a.py"]
    policy, changed, _ = learned(*map(run, [*lines, "git log -p", "ls; git push origin main"]))
    assert changed == set()
    assert verdicts(policy, run("git push origin main"), run("ls a")) == ["defer", "permit"]
    unlike = ["python d.py", "python", "python -c 'print(2)'", "python -m pip", "bash x.sh"]
    unlike += ["make evil", "sed -i s/a/b/ f -e 1e", "git log -p", "git config a b", "uv run sh"]
    unlike += ["python -W ignore d.py", "rm a"]
    assert verdicts(policy, *map(run, unlike)) == ["deny"] * len(unlike)


def test_a_command_that_would_hand_over_a_shell_asks():
    policy, changed, notes = learned(run("ls"), run("cat a | python"))
    assert changed == {("permit", "defer")}
    assert "ask-commands" in notes[0]
    assert verdicts(policy, run("ls"), run("python"), run("rm a")) == ["permit", "defer", "deny"]


def test_no_secret_or_free_text_is_printed():
    token = "ghp_marker0123456789abcdefABCDEF"
    args = {"password": "marker", "body": "marker", "say": "a marker here", "id": token}
    policy, _, _ = learned(
        Action(
            "tool",
            "login",
            args | {"auth": {"user": "marker"}, "link": "https://a.test/?k=marker"},
        ),
        Action("net", f"https://ann:marker@hooks.example.com/in/{token}?key=marker"),
        Action("fs.write", f"out/{token}", {"do": "write", "data": "marker"}),
        *map(run, ["git commit -m marker", "deploy --token marker", "echo marker", "db -pmarker"]),
        *map(run, ["API_KEY=marker deploy", "curl -H 'Authorization: marker' https://a.test"]),
        run("curl -u ann:marker https://a.test"),
        run("curl -d 'a marker here' https://a.test"),
    )
    assert "marker" not in policy.text


def test_recorded_text_stays_text():
    from libos.capabilities.targets import compile_pattern
    from libos.documents import Document
    from libos.policy.tools.spelling import flow, literal

    random = Random(1)
    pieces = [*"*?[]{},!~\\ '\"#:&\n\t\x85\xa0\u2028é😀ab-^|", "**", "null", "1e5", "010", ", "]
    for _ in range(1500):
        name = "".join(random.choices(pieces, k=random.randint(1, 4)))
        assert Document(flow({name: [name]}), "text").data == {name: [name]}
        pattern = compile_pattern("path", literal(name), False)
        others = [name.replace(char, "z") for char in name] + [f"{name}z", f"{name}/z"]
        assert pattern.matches(name) and not any(map(pattern.matches, others)), name
    odd = read("*"), read("a\n- {id: x}"), Action("tool", "*", {"a": "no"}), run("rm '*'")
    policy, changed, _ = learned(*odd, Action("net", "https://a.test/*"))
    assert changed == set()
    assert set(verdicts(policy, read("a"), pay("a", 1), Action("net", "https://a.test/b"))) == {
        "deny"
    }


PROGRAM = """
import libos
async def main(proc, goal):
    if goal:
        return await proc.fs.read("docs/a.md")
    await proc.memory.put("notes/one", 1)
    keys = [it.key for it in (await proc.memory.list("notes/")).entries]
    child = await proc.spawn("helper.yaml", "read", grants=[{"op": "fs.read"}])
    seen = [keys, await proc.wait(child), await proc.fs.list(), await proc.fs.search("x", "src")]
    if proc.context.get("commands"):
        ran = await proc.exec("mkdir -p out && cat src/* lib/* > out/all.txt")
        seen += [ran.exit_code, await proc.fs.read("out/all.txt")]
    return seen
"""


@pytest.mark.parametrize("commands", ["", pytest.param("yes", marks=needs_bubblewrap)])
def test_the_run_works_again(commands, tmp_path_factory):
    from libos.kernel.observed import learn_policy

    for name in ("docs/a.md", "src/a.py", "lib/b.py", "hr/pay.csv", "plans.txt", ".env"):
        os.makedirs(Path(name).parent, exist_ok=True)
        Path(name).write_text(f"x of {name}\n")
    Path("agent.py").write_text(PROGRAM)
    Path("helper.yaml").write_text("program: agent.py:main")
    image = {"name": "lead", "program": "agent.py:main", "grants": EVERYTHING}
    with libos.Kernel(libos.Policy.parse(OLD)) as kernel:
        first = kernel.run(image, context={"commands": commands})
        assert first.state == "done", first.error
        policy = libos.Policy.parse(learn_policy(kernel, [first.pid])[0])
        assert kernel.what_if(None, policy) == []
    with libos.Kernel(policy, tmp_path_factory.mktemp("again") / "store") as kernel:
        again = kernel.run(image, context={"commands": commands})
        assert (again.state, again.result) == ("done", first.result)

    from libos.policy.tools.moments import suppose

    def verdict(image, action):
        return suppose(policy, [action], 1, image=image).decide(policy).verdict

    assert [verdict("lead", read(it)) for it in ("hr/pay.csv", "plans.txt")] == ["deny", "defer"]
    assert [verdict("helper", read(it)) for it in ("docs/a.md", "src/a.py")] == ["permit", "deny"]


def test_many_steps_give_a_short_policy_in_any_order():
    from libos.policy.tools.learning import Seen, learn

    random, seen = Random(0), []
    for n in range(1000):
        path = f"{random.choice(['src', 'tests'])}/m{n % 40}/f{n}.py"
        url = Action("net", f"https://example.com/v1/{n}/x", {"method": "GET"})
        actions = read(path), pay(f"acct{n}", n), run(f"pytest {path}"), url
        seen += [Seen("permit", ("agent",), action) for action in actions]
    text, notes = learn(seen)
    assert len(text.splitlines()) < 20 and not notes
    assert learn(reversed(seen))[0] == text


def test_a_baseline_rule_is_dropped_only_if_a_run_did_without_it():
    from libos.policy.tools.learning import Seen, learn

    seen = [Seen("permit", ("agent",), read(".env")), Seen("deny", ("agent",), read(".ssh/a"))]
    assert "disable: [baseline-env]\n" in learn(seen)[0]
    with pytest.raises(libos.BadInput, match="nothing to learn"):
        learn(seen[1:])
