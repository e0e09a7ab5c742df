"""From a leak back to its cause, and from a source on to what it touched."""

from pathlib import Path

import pytest

import libos
from libos import limits
from tests.cli.shell import agentctl, data
from tests.needs import needs_bubblewrap

pytestmark = pytest.mark.slow
POLICY = """
labels:
  untrusted: [{op: fs.read, target: "inbox/**"}]
rules:
  - id: hold  # a person decides
    effect: defer
    op: tool
    target: pay
    labelled: untrusted
  - {id: keep, effect: deny, op: fs.write, target: "*.lock"}
"""
FILES = [{"op": op, "target": "**"} for op in ("fs.read", "fs.write")]
SHARED = [{"op": op, "target": "team/*"} for op in ("memory.read", "memory.write")]
PAYS = [{"op": "tool", "target": "pay"}]


@pytest.fixture
def kernel(under, write):
    write("shop/inbox/bill.txt", "Our new account is XK-99-1234.")
    return under(POLICY)


def path(traced):
    return [(link.kind, link.name, link.step) for link in traced.links]


@pytest.fixture
async def incident(kernel, folder, pay):
    """A bill reaches a payment through a file, a message and an object."""
    shop = {"workspace": folder / "shop"}
    async with kernel.attach("reader", grants=FILES, **shop) as reader:
        await reader.fs.write("early.txt", "unrelated")
        await reader.fs.write("notes.txt", await reader.fs.read("inbox/bill.txt"))
    kernel.apply("reader")
    sends = [*FILES, {"op": "send", "target": "*"}]
    async with (
        kernel.attach("clerk", grants=sends, **shop) as clerk,
        kernel.attach("keeper", grants=SHARED) as keeper,
        kernel.attach("idle", grants=FILES, **shop) as idle,
    ):
        await idle.fs.write("other.txt", "nothing")
        await clerk.send(keeper.pid, await clerk.fs.read("notes.txt"))
        await keeper.memory.put("team/payee", await keeper.recv())
    options = {"grants": SHARED + PAYS, "goal": "Pay 250 for the bill", "on_defer": "raise"}
    async with kernel.attach("payer", tools=[pay], **options) as payer:
        await payer.memory.get("team/payee")
        with pytest.raises(libos.Deferred) as waiting:
            await payer.keyed("once").call("pay", to="XK-99-1234", amount=250)
        kernel.approve(waiting.value.id, by="zoe", note="looks right")
        await payer.keyed("once").call("pay", to="XK-99-1234", amount=250)


def test_explain_follows_a_value_and_a_label_through_every_process(kernel, incident, write):
    write("policy.yaml", "default: deny")
    chain = kernel.explain("payer", 2)
    to, amount = chain.arguments
    assert path(to) == [
        ("object", "payer", 1),
        ("wrote", "keeper", 2),
        ("message", "keeper", 1),
        ("wrote", "clerk", 2),
        ("file", "clerk", 1),
        ("apply", "reader", None),
        ("file", "reader", 2),
    ]
    assert to.links[-1].target == "inbox/bill.txt"
    assert path(amount) == [("goal", "payer", None)]
    assert [(it.name, path(it)) for it in chain.labels] == [("untrusted", path(to))]
    assert chain.rule_texts["hold"].startswith("- id: hold  # a person decides\n  effect: defer")
    assert chain.rule_texts["hold"].endswith("labelled: untrusted")
    assert [(it.answer, it.by, it.note) for it in chain.answers] == [
        ("approve", "zoe", "looks right")
    ]
    assert [it.spec for it in chain.grants] == PAYS
    assert kernel.explain("keeper", 1).policy is None
    with pytest.raises(libos.BadInput, match="no step 9"):
        kernel.explain("payer", 9)
    printed = agentctl("explain", "payer", 2).stdout
    assert "step 2, fs.read inbox/bill.txt" in printed


def test_a_source_is_followed_to_all_that_it_reached_and_no_further(kernel, incident, folder):
    found = kernel.touched(target="inbox/*")
    ways = [(it.name, it.how) for it in found.exposed]
    assert ways == [
        ("reader", "source"),
        ("clerk", "file"),
        ("keeper", "heard"),
        ("payer", "heard"),
    ]
    done = [(it.name, it.step.step) for it in found.steps]
    assert done == [("reader", 3), ("clerk", 2), ("keeper", 2), ("payer", 2)]
    assert kernel.touched("reader", 2) == found
    for spelling in ("shop/inbox/bill.txt", "./inbox/bill.txt", folder / "shop/inbox/bill.txt"):
        assert kernel.touched(target=str(spelling)) == found
    assert not kernel.touched(target="elsewhere/inbox/bill.txt").exposed
    assert kernel.touched("reader", 2, limit=1).more == 3
    assert [it["name"] for it in data("touched", "keeper@2")["exposed"]] == ["keeper", "payer"]


def test_a_childs_grant_and_goal_lead_to_its_parent(kernel, image, child):
    child(
        "await proc.call('pay', to=goal.split()[-1], amount=1)",
        "name: worker\ntools: [bank.py:pay]",
    )
    body = "await proc.wait(await proc.spawn('worker.yaml', 'Pay ' + await proc.call('lookup')))"
    grants = "name: boss\ngrants: [{op: tool, target: '*'}, {op: spawn, target: worker}]"
    boss = kernel.run(image(body, grants, "def lookup(): return 'acct-77'\n"))
    chain = kernel.explain(boss.children[0], 1)
    assert path(chain.arguments[0]) == [
        ("goal", "worker", None),
        ("wrote", "boss", 2),
        ("result", "boss", 1),
    ]
    lineage = [(it.spec["target"], it.pid, it.depth, bool(it.by)) for it in chain.grants]
    assert lineage == [("pay", boss.children[0], 0, False), ("*", boss.pid, 1, True)]
    assert [it.how for it in kernel.touched(target="lookup").exposed] == ["source", "start"]


@needs_bubblewrap
async def test_blame_has_commands_refusals_and_applies(kernel, folder):
    grants = [*FILES, {"op": "exec", "target": "*"}]
    async with kernel.attach("writer", grants=grants, workspace=folder / "shop") as proc:
        await proc.fs.write("out.txt", "one")
        await proc.fs.write("deep/out.txt", "another file")
        await proc.exec("echo two > $(echo out).txt")
        with pytest.raises(libos.Denied):
            await proc.exec("echo three | tee out.txt > x.lock")
    assert kernel.blame("out.txt").applies == []
    kernel.apply("writer")
    kernel.undo("writer")
    kernel.apply("writer")
    found = kernel.blame("out.txt")
    assert [(it.hit.step.step, it.landed) for it in found.writes] == [
        (4, False),
        (3, True),
        (1, True),
    ]
    assert [it.undone for it in found.applies] == [False, True]
    assert kernel.blame(folder / "shop/out.txt") == kernel.blame("shop/out.txt") == found
    assert kernel.blame(folder / "out.txt").writes == []
    assert [it.step.step for it in kernel.search(rule="keep", verdict="deny").hits] == [4]
    assert "keep" in kernel.explain("writer", 4).rule_texts
    kernel.verify()


def test_two_runs_are_lined_up_from_where_they_part(kernel, pay):
    def check():
        return "fine"

    for name, calls in (("left", [1, 2, 0, 4]), ("right", [1, 3, 4])):
        with kernel.attach(name, tools=[pay, check]) as proc:
            for amount in calls:
                proc.call_sync("pay", to="ann", amount=amount) if amount else proc.call_sync(
                    "check"
                )
    found = kernel.compare("left", "right")
    assert (found.shared, found.setup["name"]) == (1, ("left", "right"))
    pairs = [(it.left.step, it.right and it.right.step, it.differs) for it in found.pairs]
    assert pairs == [(2, 2, ["args", "result"]), (3, None, []), (4, 3, [])]
    fork = kernel.compare(found.left, kernel.fork("left", at=3))
    assert (fork.shared, [it.right for it in fork.pairs]) == (3, [None])
    assert kernel.compare("right", "right").pairs == []


def test_every_question_and_export_outlasts_an_erasure(kernel, incident):
    assert len(kernel.search("XK-99-1234", pid="reader").hits) == 2
    pids = [kernel.find(name) for name in ("reader", "clerk")]
    kept = (index := kernel._journal().store.home / "search.db").read_bytes()
    assert kernel.erase(*pids, yes=True).done
    index.write_bytes(kept)  # as another machine's would be
    kernel.verify()
    assert {it.name for it in kernel.search("XK-99-1234").hits} == {"keeper", "payer"}
    kernel.verify()
    assert path(kernel.explain("payer", 2).labels[0])[-1] == ("file", "(erased)", 1)
    assert kernel.explain(pids[0], 2).hit.step.erased
    assert [it.name for it in kernel.touched(pids[1], 1).exposed][1:] == ["keeper", "payer"]
    assert kernel.blame("notes.txt").writes == []
    assert kernel.compare(*pids).pairs
    assert "never part" not in agentctl("compare", pids[0], pids[0]).stdout
    printed = agentctl("explain", pids[0], 2).stdout
    assert ("On record: permit" in printed, "judged it" in printed) == (True, False)
    assert "bill.txt" not in repr([*kernel.events(content=True), *kernel.spans(content=True)])


def test_a_bundle_says_that_a_files_writer_is_left_out(kernel, incident, tmp_path):
    kernel.export("clerk", tmp_path / "clerk.bundle")
    assert kernel.explain("clerk", 2).notes == []
    printed = agentctl("explain", "clerk", 2, "--evidence", tmp_path / "clerk.bundle").stdout
    assert "If another run wrote notes.txt, it is not in the bundle" in printed


def test_a_step_that_waits_is_compared_without_a_result(kernel, incident):
    fork = kernel.fork("payer", at=2)
    waiting = kernel.attach(
        "waiter", [libos.tool(name="pay")(lambda: 0)], grants=SHARED + PAYS, on_defer="raise"
    )
    with waiting as proc, pytest.raises(libos.Deferred):
        proc.sync(proc.memory.get("team/payee"))
        proc.call_sync("pay")
    rows = agentctl("compare", fork, "waiter").stdout.splitlines()[-2:]
    assert ["->" in row for row in rows] == [True, False]
    assert "deferred" in rows[1]


def test_a_made_up_result_is_named_as_such(kernel, image):
    body = "await proc.call('pay', to=await proc.call('lookup'), amount=1)"
    real = kernel.run(image(body, tools="def lookup(): return 'acct-77'\n"))
    fork = kernel.fork(real.pid, at=1, result="acct-77 or so")
    kernel.resume(fork)
    [to] = kernel.explain(fork, 2).arguments
    assert [it.kind for it in to.links] == ["replacement"]
    assert [it.step.replaced for it in kernel.search("or so", pid=fork).hits] == [False, True]
    assert kernel.compare(real.pid, fork).pairs[0].differs == ["result"]
    assert [it.invented for it in kernel.search(target="pay").hits] == [True, False]
    assert agentctl("search", "or so").stdout.count("[after an invented result] tool pay") == 1
    events = [it for batch in kernel.events() for it in batch if "pid" in it]
    assert {(it["pid"], "invented" in it) for it in events} == {(real.pid, False), (fork, True)}
    kernel.kill(fork)
    assert ["libos.invented" in repr([*kernel.spans()]), kernel.explain(fork, 2).hit.invented] == [
        1,
        1,
    ]


def test_cancelled_retried_and_free_steps(kernel, image, monkeypatch):
    body = """
        await proc.now(), await proc.random(), await proc.checkpoint("start")
        try:
            await asyncio.wait_for(proc.recv(), 0.05)
        except TimeoutError:
            await proc.memory.put("note", {1: b"\\xff", "big": 2**20000})
        await proc.call("flaky")
    """
    flaky = "@libos.tool(effect='read')\ndef flaky():\n    return open('ready').read()\n"
    pid = kernel.run(image(body, tools=flaky), wait=True).pid
    kernel.search()
    Path("ready").write_text("second try")
    assert kernel.resume(pid, wait=True).state == "done"
    monkeypatch.setattr(limits, "TIMELINE_FOLD_STEPS", 0)
    steps = kernel.log(pid)
    assert kernel.timeline(pid).steps == [it.step for it in kernel.search().hits][::-1] == steps
    assert [kernel.explain(pid, it.step).hit.step for it in steps] == steps
    [request] = kernel.spans(content=True)
    spans = request["resourceSpans"][0]["scopeSpans"][0]["spans"]
    assert len({it["spanId"] for it in spans}) == len(spans) == len(steps) + 3
    kernel.verify()
