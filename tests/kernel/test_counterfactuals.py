"""Forks with something otherwise, and stepping."""

import asyncio
import socket
import sqlite3
import threading
import time

import pytest
from pydantic import BaseModel

import libos
from libos import limits
from libos.audit.store import DATABASE
from tests.needs import needs_bubblewrap

LOOK = """
    from pydantic import BaseModel
    class Order(BaseModel):
        owner: str
        total: int
    @libos.tool(effect="read")
    def look(broken: bool = False) -> Order:
        if broken:
            raise KeyError("gone")
        return Order(owner="ann", total=5)
"""
REFUND = """
    order = await proc.call("look", broken=goal == "broken")
    return await proc.call("pay", to=order.owner, amount=order.total)
"""
OWNERS = """
    trusted:
      owners: {op: tool, target: look, fields: owner}
    rules:
      - {id: known, effect: deny, op: tool, target: pay, unless: {from: {to: [owners, goal]}}}
      - id: small
        effect: deny
        op: tool
        target: pay
        unless: {after: {op: tool, target: look, result: "result.total < 100"}}
"""
EVE = {"owner": "eve", "total": 7}


def test_an_invented_result_is_typed_marked_and_is_what_rules_see(under, image, ledger):
    kernel = under(OWNERS)
    pid = kernel.run(image(REFUND, tools=LOOK)).pid
    fork = kernel.fork(pid, 1, result=EVE)
    [request] = kernel.resume(fork).requests
    assert (request.args, request.rules) == ({"to": "eve", "amount": 7}, ["fork-invented"])
    assert ledger() == ["ann 5"]
    kernel.approve(request.id)
    report = kernel.resume(fork)
    assert (report.result, report.invented) == ("paid 7", True)
    assert report.replaced == [{"what": "result", "step": 1, "fork": fork}]
    assert [(it.replaced, it.result) for it in kernel.log(fork)] == [(True, EVE), (False, "paid 7")]
    assert [it.replaced for it in kernel.log(pid)] == [False, False]
    assert kernel.replay(fork).result == "paid 7"
    assert kernel.replay(pid).result == "paid 5"
    assert kernel.what_if(fork, "policy.yaml") == []

    large = kernel.fork(fork, 1, result={"owner": "ann", "total": 500})
    assert "small" in kernel.resume(large).error
    assert len(kernel.show(large).replaced) == 1
    kernel.verify()


def test_a_step_that_failed_can_be_given_a_result(kernel, image):
    failed = kernel.run(image(REFUND, tools=LOOK), "broken")
    assert failed.state == "failed"
    assert kernel.resume(kernel.fork(failed.pid, 1, result=EVE)).requests[0].args["to"] == "eve"


def test_no_invented_past_goes_live_nor_its_child(kernel, image, child):
    child("return await proc.now()")
    body = "await proc.now()\nawait proc.random()\nreturn await proc.spawn('worker.yaml', '')"
    pid = kernel.run(image(body, "grants: [{op: spawn}]")).pid
    fork = kernel.fork(pid, 2, result=0.5)
    worker = kernel.resume(fork).result
    assert kernel.show(worker).invented
    attempts = [(pid, 2, {"result": 0.5}), (fork, None, {}), (fork, 2, {}), (worker, 0, {})]
    for source, at, more in [*attempts, (kernel.fork(fork), None, {})]:
        with pytest.raises(libos.BadInput, match="can't be --live"):
            kernel.fork(source, at, live=True, **more)
    assert not kernel.show(kernel.fork(fork, 1, live=True)).invented


def test_a_replacement_refills_nothing_and_sheds_nothing(under, image, ledger, write):
    kernel = under("labels: {seen: [{op: tool, target: look}]}")
    grants = "grants: [{op: tool, target: look}, {op: tool, target: pay, uses: 1}]"
    pid = kernel.run(image(REFUND, grants, LOOK)).pid
    lax = write("lax.yaml", "default: permit")
    for at, more in ((1, {"result": EVE}), (0, {"goal": "Again.", "live": True})):
        with libos.Kernel() as plain:
            report = plain.resume(plain.fork(pid, at, policy=lax, **more))
        assert "used up" in report.error
        assert (report.labels, report.policy) == (["seen"], str(lax))
    with pytest.raises(libos.BadInput, match="another would override"):
        kernel.resume(kernel.fork(pid, 1, policy=lax))
    assert ledger() == ["ann 5"]


def test_a_programs_new_goal_takes_the_place_of_the_old_for_rules_too(under, image):
    kernel = under(OWNERS.partition("      - id: small")[0])
    body = "await proc.call('pay', to=goal, amount=1)\nawait proc.call('pay', to='ann', amount=1)"
    pid = kernel.run(image(body), "ann").pid
    fork = kernel.fork(pid, 0, live=True, goal="bob")
    assert kernel.resume(fork).goal == "bob"
    assert [it.verdict for it in kernel.log(fork)] == ["permit", "deny"]
    assert kernel.replay(fork).state == "failed"


@pytest.mark.parametrize(
    ("at", "more", "fault"),
    [
        (1, {"result": {"owner": "eve"}}, "total: Field required"),
        (2, {"result": 5}, "valid string"),
        (3, {"result": None}, "only for: tool, model"),
        (4, {"result": "paid"}, "not let through"),
        (None, {"result": "paid"}, "--at STEP"),
        (0, {"result": "paid"}, "--at STEP"),
        ("mark", {"result": "paid"}, "--at STEP"),
        (9, {"result": "paid"}, "no step"),
        (1, {"goal": "Other."}, "--at 0"),
        (0, {"goal": " "}, "empty"),
        (1, {"model": "gpt"}, "names no model"),
        (1, {"model": "openai:x"}, "no model to replace"),
        (1, {"policy": "missing.yaml"}, "missing.yaml"),
    ],
)
def test_what_cannot_be_replaced_is_refused_and_leaves_no_fork(kernel, image, at, more, fault):
    body = REFUND.replace("return ", "") + "    await proc.checkpoint('mark')\n"
    pid = kernel.run(image(body + "    await proc.call('pay', to=1)", tools=LOOK)).pid
    with pytest.raises(libos.BadInput, match=fault):
        kernel.fork(pid, at, **more)
    assert len(kernel.ps(all=True)) == 1


class Quote(BaseModel):
    cents: int


def quote() -> Quote:
    return Quote(cents=5)


def test_an_attached_process_gets_its_type_back(kernel):
    with kernel.attach("buyer", [quote]) as proc:
        proc.call_sync("quote")
    with pytest.raises(libos.BadInput, match="cents"):
        kernel.fork(proc.pid, 1, result={}, tools=[quote])
    with pytest.raises(libos.BadInput, match="your own code"):
        kernel.fork(proc.pid, 0, goal="Other.")
    for result in (Quote(cents=9), {"cents": 9}):
        with kernel.attach(kernel.fork(proc.pid, 1, result=result), [quote], resume=True) as fork:
            assert fork.call_sync("quote") == Quote(cents=9)


def test_a_request_a_listing_and_a_message_take_their_own_forms(kernel, image):
    with socket.socket() as closed:  # it is bound, and never listens
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        cases = [
            (f"(await proc.fetch('{url}')).status", {"status": 404}, 404),
            (f"(await proc.fetch('{url}')).text", "päge", "päge"),
            ("await proc.fs.list('.')", ["a.txt"], ["a.txt"]),
            ("await proc.recv(timeout=0)", {"n": 1}, {"n": 1}),
            ("await proc.ask('Sure?')", "yes", "yes"),
        ]
        grants = f"grants: [{{op: [fs.read, ask]}}, {{op: net, target: '{url}'}}]"
        for call, given, result in cases:
            pid = kernel.run(image(f"return {call}", grants)).pid
            assert kernel.resume(kernel.fork(pid, 1, result=given)).result == result
        with pytest.raises(libos.BadInput):
            kernel.fork(pid, 1, result="\ud800")


@pytest.mark.slow
@needs_bubblewrap
def test_a_replaced_command_has_changed_no_file(kernel, image):
    body = "ran = await proc.exec('echo x > made')\nreturn [ran.exit_code, ran.stderr]"
    report = kernel.run(image(body, "grants: [{op: [exec, fs.read, fs.write]}]"))
    assert (report.result, report.changed) == ([0, ""], True)
    report = kernel.resume(kernel.fork(report.pid, 1, result={"exit_code": 2, "stderr": "no"}))
    assert (report.result, report.changed) == ([2, "no"], False)


@pytest.mark.slow
def test_code_and_the_calls_inside_it_can_be_replaced(kernel, image, write):
    write("note", "real")
    body = "return (await proc.code('print(open(\"note\").read())')).stdout"
    pid = kernel.run(image(body, "grants: [{op: [code, fs.read]}]")).pid
    read = kernel.log(pid)[-1]
    assert [it.step.step for it in kernel.step_through(pid, breaks=[read.step])] == [1]
    for at in (1, read.step):
        fork = kernel.fork(pid, at, result="made up")
        assert kernel.resume(fork).result.strip() == kernel.replay(fork).result.strip() == "made up"


WRITER = """
    await proc.fs.write("notes.txt", "first")
    async with asyncio.timeout(0.25):
        await asyncio.gather(proc.now(), asyncio.to_thread(proc.call_sync, "pay", to="x", amount=1))
        await proc.fs.write("notes.txt", "second")
    return await proc.call("pay", to="y", amount=500)
"""
GRANTS = "grants: [{op: [fs.write, tool]}]"


@pytest.mark.slow
def test_time_at_a_stop_is_no_divergence(careful, image, monkeypatch, ledger):
    pid = careful.run(image(WRITER.replace("0.25", "2"), GRANTS)).pid
    image(WRITER, GRANTS)
    monkeypatch.setattr(limits, "STUCK_SECONDS", 0.2)
    seen = []
    for stop in careful.step_through(pid):
        time.sleep(0.35 * (stop.step.step in (2, 3)))
        seen.append((stop.step.step, stop.read("notes.txt"), stop.where[-1].text[:12]))
        assert [it.path for it in stop.changes()] == ["notes.txt"]
    assert sorted(seen) == [
        (1, b"first", "await proc.f"),
        (2, b"first", "await asynci"),
        (3, b"first", "await asynci"),
        (4, b"second", "await proc.f"),
        (5, b"second", "return await"),
    ]
    assert ledger() == ["x 1"]


def test_breakpoints_forking_and_leaving(careful, image):
    pid = careful.run(image(WRITER.replace("0.25", "30"), GRANTS)).pid
    for breaks, steps in ((["big"], [5]), (["defer", 1], [1, 5]), ("notes.txt", [1, 4])):
        assert [it.step.step for it in careful.step_through(pid, breaks=breaks)] == steps
    stops = careful.step_through(pid, breaks=["now"])
    fork = next(stops).fork(result=1.5)
    stops.close()
    assert "libos-stepping" not in [thread.name for thread in threading.enumerate()]
    assert [it.result for it in careful.log(fork) if it.replaced] == [1.5]
    image("await proc.random()", GRANTS)
    with pytest.raises(libos.Diverged, match="step 1"):
        [*careful.step_through(pid)]


@pytest.fixture
def long_run(kernel):
    """Longer than a page of records, with a payload too large to come with its page."""

    async def program(proc, goal=""):
        for n in range(600):
            await proc.checkpoint(f"at {n}")
        return await proc.call("large")

    async def record():
        async with kernel.attach("long", [large]) as proc:
            await program(proc)

    asyncio.run(record())
    return program


def large() -> str:
    return "x" * 10_000


@pytest.mark.slow
@pytest.mark.sqlite
@pytest.mark.parametrize("column", ["leaf", "payload", "mac"])
def test_a_replay_checks_every_record_of_every_page(kernel, long_run, home, column):
    async def program(proc, goal):
        await long_run(proc)

    assert kernel.replay("long", program, [large]).steps == 601
    file = home / DATABASE
    db = sqlite3.connect(file, isolation_level=None)
    [(last,)] = db.execute("SELECT max(position) FROM records")
    for position in (700, 701, last - 1):
        [(was,)] = db.execute(f"SELECT {column} FROM records WHERE position = ?", [position])
        change = f"UPDATE records SET {column} = ? WHERE position = ?"
        db.execute(change, [was[:-1] + bytes([was[-1] ^ 1]), position])
        with pytest.raises(libos.Tampered, match=f"record {position}"):
            kernel.replay("long", program, [large])
        db.execute(change, [was, position])
    db.close()
