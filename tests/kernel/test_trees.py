"""Children: what they may do, what they cost, and what reaches them from above."""

import asyncio
import time

import pytest

import libos
from tests.stores import tables

SPAWN = {"op": "spawn", "target": "*"}
PAY = {"op": "tool", "target": "pay"}
FILES = {"op": ["fs.read", "fs.write"], "target": "**"}


async def test_a_child_runs_with_a_tool_of_its_parent(kernel, child, pay, paid):
    worker = child('return [proc.parent, await proc.call("pay", to=goal, amount=1)]')
    async with kernel.attach("boss", [pay], grants=[SPAWN, PAY]) as proc:
        pid = await proc.spawn(worker, "ann", grants=[PAY])
        assert await proc.wait(pid) == [proc.pid, "paid 1"]
    assert paid == [("ann", 1)]
    assert [(it.name, it.parent) for it in kernel.ps(all=True)][1] == ("worker", proc.pid)
    assert kernel.show(proc.pid).spent == {"calls": 2, "processes": 2}
    kernel.verify()


def test_blocking_code_spawns_and_waits(kernel, child):
    worker = child("await proc.sleep(0.01); return goal * 2")
    with kernel.attach("boss", grants=[SPAWN]) as proc:
        assert proc.sync(proc.wait(proc.sync(proc.spawn("worker.yaml", "ab")))) == "abab"
        assert proc.sync(proc.wait(proc.sync(proc.spawn(worker, "c")))) == "cc"


@pytest.mark.parametrize(
    ("asked", "why"),
    [
        ({"op": "tool", "target": "*"}, "covers tool"),
        (PAY, "amount to fit"),
        ({**PAY, "args": {"amount": {"le": 501}}}, "amount to fit"),
        ({"op": "fs.read", "target": "docs/**"}, "repeat it"),
        ({"op": "fs.write", "target": "docs/a"}, "covers fs.write"),
        ({"op": "net", "target": "https://*.example.com"}, "covers net"),
        ({"op": "exec", "target": "git"}, "covers exec"),
    ],
)
async def test_a_wider_grant_is_refused(kernel, child, asked, why):
    held = [
        {**PAY, "args": {"amount": {"le": 500}}},
        {"op": "fs.read", "target": "**", "except": "**/*.key"},
        {"op": "net", "target": "https://api.example.com"},
        {"op": "exec", "target": "git status"},
    ]
    worker = child("return 1")
    async with kernel.attach("boss", grants=[SPAWN, *held]) as proc:
        with pytest.raises(libos.Denied, match=why):
            await proc.spawn(worker, grants=[asked])
        assert len(kernel.ps(all=True)) == 1
        assert await proc.wait(await proc.spawn(worker, grants=held)) == 1


async def test_no_code_is_imported_without_a_permit(kernel, write, folder):
    write("w.py", "open('imported', 'w')\nasync def main(proc, goal): ...")
    write("w.yaml", "program: w.py:main")
    async with kernel.attach("boss", grants=[{"op": "spawn", "target": "other"}]) as proc:
        with pytest.raises(libos.Denied, match="No grant allows this spawn"):
            await proc.spawn("w.yaml")
    assert not (folder / "imported").exists()


TRY_PAY = """
    try:
        return await proc.call("pay", to="x", amount=int(await proc.recv()))
    except libos.Denied as error:
        return str(error)
"""


async def test_uses_are_shared_and_revoking_cascades(kernel, child, pay, paid):
    worker, talk = child(TRY_PAY), {"op": "send", "target": "*"}
    async with kernel.attach("boss", [pay], grants=[{**PAY, "uses": 2}, SPAWN, talk]) as proc:
        pids = [await proc.spawn(worker, grants=[{**PAY, "uses": 5}]) for _ in range(3)]
        await proc.call("pay", to="x", amount=0)

        async def outcome(pid):
            await proc.send(pid, 1)
            return await proc.wait(pid)

        assert await outcome(pids[0]) == "paid 1"
        assert "g1 is used up" in await outcome(pids[1])
        kernel.grant(proc.pid, PAY)
        late = await proc.spawn(worker, grants=[PAY])
        kernel.revoke(proc.pid, kernel.show(proc.pid).grants[-1].id)
        assert "was revoked" in await outcome(late)
        assert "used up" in await outcome(pids[2])
    assert len(paid) == 2


def test_a_denial_holds_for_child_and_grandchild_each_under_its_own_pid(kernel, child, write):
    write("no.yaml", "default: permit\nrules: [{id: no, effect: deny, op: fs.read, target: a}]")
    write("a", "text")
    body = """
        below = [] if goal == "..." else await proc.wait(await proc.spawn("worker", goal + "."))
        try:
            await proc.fs.read("a")
        except libos.Denied:
            return [proc.pid, *below]
    """
    report = kernel.run(child(body, f"policy: no.yaml\ngrants: {[SPAWN, FILES]}"), ".")
    assert len(report.result) == 3
    for pid in report.result:
        assert [(it.verdict, it.rules) for it in kernel.log(pid)][-1] == ("deny", ["no"])
    assert kernel.replay(report.pid).result == report.result


def test_everyone_spawns_three_under_a_cap_of_ten_and_killing_the_root_stops_all(kernel, child):
    body = """
        for _ in range(3):
            try:
                await proc.spawn("worker")
            except libos.BudgetExceeded:
                pass
        await proc.recv()
    """
    report = kernel.run(child(body, f"grants: {[SPAWN]}\nbudget: {{processes: 10}}"))
    assert [it.state for it in kernel.ps()] == ["waiting"] * 10
    assert report.spent["processes"] == 10
    assert len(kernel.kill(report.pid)) == 10
    assert kernel.ps() == []
    kernel.verify()


def test_depth_is_a_budget(kernel, child):
    body = "return await proc.wait(await proc.spawn('worker'))"
    report = kernel.run(child(body, f"grants: {[SPAWN]}\nbudget: {{depth: 2}}"))
    assert "only 2 levels deep" in report.error
    assert [it.state for it in kernel.ps(all=True)] == ["failed"] * 3


async def test_a_child_spends_its_own_budget_and_its_parents(kernel, child, pay, paid):
    worker = child("while True: await proc.call('pay', to='x', amount=1)")
    async with kernel.attach("boss", [pay], grants=[SPAWN, PAY], budget={"calls": 7}) as proc:
        for budget, why in (({"calls": 2}, "of 2 calls is"), ({"calls": 99}, "of 7 calls, which")):
            with pytest.raises(libos.ProcessError, match=why):
                await proc.wait(await proc.spawn(worker, grants=[PAY], budget=budget))
    assert len(paid) == 5


async def test_restrict_is_for_good_and_no_fork_undoes_it(kernel, child, pay):
    worker = child("return 1")
    async with kernel.attach("planner", [pay], grants=[PAY, SPAWN]) as proc:
        await proc.now()
        await proc.restrict([{**PAY, "args": {"to": "ann"}, "uses": 2}, SPAWN])
        await proc.restrict([{"op": "tool", "target": "*"}, SPAWN, FILES])
        await proc.call("pay", to="ann", amount=1)
        with pytest.raises(libos.Denied, match="to fit"):
            await proc.call("pay", to="eve", amount=1)
        with pytest.raises(libos.Denied, match="more than its parent"):
            await proc.spawn(worker, grants=[PAY])
        fork = kernel.fork(proc.pid, at=1, live=True)
    async with kernel.attach(fork, [pay], resume=True) as proc:
        await proc.now()
        with pytest.raises(libos.Denied):
            await proc.call("pay", to="eve", amount=1)
        await proc.call("pay", to="ann", amount=1)
        with pytest.raises(libos.Denied, match="used up"):
            await proc.call("pay", to="ann", amount=2)


async def test_a_child_has_a_folder_and_a_branch_that_is_merged_on_request(
    kernel, child, write, folder
):
    write("sub/in.txt", "in")
    worker = child("await proc.fs.write('out.txt', goal + await proc.fs.read('in.txt'))")
    async with kernel.attach("boss", grants=[SPAWN, FILES], workspace=folder) as proc:
        await proc.fs.write("sub/in.txt", "!")
        one, two = [await proc.spawn(worker, it, grants=[FILES], cwd="sub") for it in "ab"]
        await asyncio.gather(proc.wait(one), proc.wait(two))
        assert await proc.fs.list("sub") == ["in.txt"]
        assert await proc.merge(one) == ["sub/out.txt"]
        assert await proc.merge(one) == []
        with pytest.raises(libos.Conflict, match="sub/out.txt"):
            await proc.merge(two)
        assert await proc.fs.read("sub/out.txt") == "a!"
        with pytest.raises(libos.InvalidCall, match="inside the workspace"):
            await proc.spawn(worker, cwd="../x")


async def test_an_image_that_an_agent_wrote_names_no_host_code(kernel, child, folder, write):
    child("return 1")
    async with kernel.attach("boss", grants=[SPAWN, FILES], workspace=folder) as proc:
        await proc.fs.write("own.yaml", "program: worker.py:main")
        await proc.fs.write("worker.yaml", "program: worker.py:main\n# mine")
        await asyncio.sleep(0.02)
        write("late.yaml", "program: worker.py:main")  # as a host tool could
        for image in ("own.yaml", "worker.yaml", "late.yaml", {"program": "worker.py:main"}):
            with pytest.raises(libos.Denied, match="can't have `program`"):
                await proc.spawn(image)
        with pytest.raises(libos.Denied, match="covers exec"):
            await proc.spawn({"command": "true"})
        with pytest.raises(libos.InvalidCall, match="no image nobody.yaml"):
            await proc.spawn("nobody.yaml")
        with pytest.raises(libos.InvalidCall, match="For a file, write worker.yaml"):
            await proc.spawn("worker")


async def test_a_wait_that_could_never_end_is_refused(kernel, child):
    worker = child("await proc.recv()")
    async with kernel.attach("boss", grants=[SPAWN]) as proc:
        pid = await proc.spawn(worker)
        for other in (proc.pid, "abc"):
            with pytest.raises(libos.InvalidCall, match="not the pid of a child"):
                await proc.wait(other)
        with pytest.raises(libos.InvalidCall, match="could never end"):
            proc.sync(proc.wait(pid))
        with pytest.raises(TimeoutError, match="did not end within 0.01 s"):
            await proc.wait(pid, timeout=0.01)
        kernel.kill(pid, by="ann")
        with pytest.raises(libos.ProcessError, match="Killed by ann"):
            await proc.wait(pid)


async def test_pause_and_resume_reach_the_tree_but_leave_a_childs_own_pause(
    kernel, child, pay, paid
):
    worker = child("await proc.recv(); await proc.call('pay', to=goal, amount=1)")
    async with kernel.attach("boss", [pay], grants=[SPAWN, PAY]) as proc:
        one, two = [await proc.spawn(worker, it, grants=[PAY]) for it in "ab"]
        kernel.pause(two)
        kernel.pause(proc.pid)
        kernel.send(one, 0)
        kernel.send(two, 0)
        await asyncio.sleep(0.05)
        assert (paid, [it.state for it in kernel.ps()]) == ([], ["paused"] * 3)
        kernel.unpause(proc.pid)
        await proc.wait(one)
        assert (paid, kernel.show(two).state) == ([("a", 1)], "paused")


def test_a_childs_request_stops_the_run_and_resume_carries_on_the_tree(
    careful, child, ledger, image
):
    child("return await proc.call('pay', to='x', amount=200)", f"grants: {[PAY]}")
    boss = image("return await proc.wait(await proc.spawn('worker'))", f"grants: {[SPAWN, PAY]}")
    report = careful.run(boss)
    assert (report.state, report.waits_for) == ("waiting", report.children)
    (request,) = careful.approvals()
    careful.approve(request.id)
    assert careful.resume(report.pid).result == "paid 200"
    assert ledger() == ["x 200"]


def test_a_failed_child_is_resumed_and_then_its_parent(kernel, child, image, write):
    child("assert open('ok').read(); return 5")
    report = kernel.run(
        image("return await proc.wait(await proc.spawn('worker'))", f"grants: {[SPAWN]}")
    )
    assert "FileNotFoundError" in report.error
    write("ok", "yes")
    assert kernel.resume(report.children[0]).result == 5
    assert kernel.resume(report.pid).result == 5


def test_kill_all_ends_every_tree_and_fork(kernel, child):
    pid = kernel.run(child("await proc.recv()")).pid
    kernel.fork(pid)
    with kernel.attach("other") as proc:
        assert len(kernel.kill_all()) == 3
        with pytest.raises(libos.Stopped):
            proc.sync(proc.now())
    assert kernel.ps() == []


SUPERVISE = {"op": "supervise", "target": "worker"}


async def test_a_supervisor_follows_live_and_pauses_forks_and_kills(kernel, child, pay, paid):
    body = """
        for amount in range(1000):
            await proc.call('pay', to='x', amount=amount)
            await proc.sleep(0.005)
    """
    worker = child(body)
    async with kernel.attach("boss", [pay], grants=[SPAWN, PAY, SUPERVISE]) as proc:
        pid, seen = await proc.spawn(worker, grants=[PAY]), []
        async for step in proc.follow(pid):
            if step.op == "tool" and step.outcome == "ok":
                seen.append(step.args["amount"])
                if seen[-1] == 2:
                    await proc.pause(pid)
                    assert kernel.show(pid).state == "paused"
                    await proc.resume(pid)
                    fork = await proc.fork(pid, at=1)
                    await proc.kill(pid)
        assert seen == [amount for _, amount in paid]
        assert (len(seen) < 100, kernel.show(pid).error) == (True, f"Killed by process {proc.pid}.")
        kernel.pause(fork)
        with pytest.raises(libos.ProcessError, match="Only an operator"):
            await proc.resume(fork)
        with pytest.raises(libos.Denied, match="No grant allows this supervise"):
            await proc.kill(proc.pid)


def test_restart_bounds_what_a_resume_replays(kernel, image, ledger, folder):
    body = """
        open('starts', 'a').write(str(goal))
        await proc.call('pay', to='x', amount=int(goal))
        if int(goal) < 3:
            await proc.restart(int(goal) + 1)
        return await proc.recv()
    """
    pid = kernel.run(image(body), "1").pid
    kernel.send(pid, "end")
    assert kernel.resume(pid).result == "end"
    assert ((folder / "starts").read_text(), len(ledger())) == ("1233", 3)
    assert kernel.replay(pid).result == "end"


def test_an_embedded_kernel_reloads_its_policy_and_keeps_the_last_valid_one(
    open_kernel, write, pay
):
    path = write("policy.yaml", "default: permit")
    with open_kernel(path).attach("payer", [pay]) as proc:
        proc.call_sync("pay", to="x", amount=1)
        for text in ("rules: []", "default: permit\nrules: [{efect: deny}]"):
            path.write_text(text)
            time.sleep(0.21)
            with pytest.raises(libos.Denied):
                proc.call_sync("pay", to="x", amount=1)


async def test_no_supervisor_lifts_an_operators_pause_from_above_or_below(kernel, child):
    body = """
        if goal:
            await proc.spawn("worker", goal[1:], grants=[{"op": "spawn"}])
        if goal != "a":
            await proc.recv()
    """
    top = (await kernel.run_async(child(body, f"grants: {[SPAWN]}"), "ba")).pid
    _, done, leaf = (each.pid for each in kernel.ps(all=True))
    async with kernel.attach("guard", grants=[SUPERVISE]) as proc:
        await proc.pause(leaf)
        kernel.pause(done)
        for order in (proc.resume(done), proc.resume(leaf), proc.fork(leaf)):
            with pytest.raises(libos.ProcessError, match="Only an operator"):
                await order
        kernel.unpause(leaf)
        kernel.pause(done)
        await proc.pause(top)
        await proc.resume(top)
    assert [kernel.show(pid).state for pid in (top, leaf)] == ["waiting", "paused"]
    assert (await kernel.resume_async(done)).state == "done"
    assert kernel.show(leaf).state == "waiting"


def test_a_fork_that_a_tree_makes_dies_with_it_and_stays_a_rehearsal(kernel, child, image):
    send = {"op": "send"}
    child("await proc.send(proc.parent, proc.pid); await proc.recv()", f"grants: {[send]}")
    body = """
        await proc.spawn("worker")
        fork = await proc.fork(await proc.recv(), at=0)
        await proc.resume(fork)
        await proc.wait(fork)
    """
    report = kernel.run(image(body, f"grants: {[SPAWN, SUPERVISE, send]}"))
    assert [it.rules for it in kernel.approvals()] == [["fork-rehearsal"]]
    assert (len(kernel.kill(report.pid)), kernel.ps()) == (3, [])
    kernel.verify()


def test_a_fork_of_a_program_that_used_its_pid_goes_on_under_its_own(kernel, image):
    pid = kernel.run(image("await proc.checkpoint('p' + proc.pid); return proc.pid")).pid
    fork = kernel.fork(pid, at=1)
    assert kernel.resume(fork).result == kernel.replay(fork).result == fork


def test_any_exception_fails_a_program_and_restart_leaves_a_task_group(kernel, image):
    body = """
        if not goal:
            async with asyncio.TaskGroup():
                await proc.restart("again")
        raise BaseException(goal)
    """
    assert kernel.run(image(body)).error == "BaseException: again"


def test_a_depth_budget_can_be_above_the_default(kernel, child, monkeypatch):
    monkeypatch.setattr("libos.limits.TREE_DEPTH", 1)
    kernel.run(child("await proc.spawn('worker')", f"grants: {[SPAWN]}\nbudget: {{depth: 3}}"))
    assert len(kernel.ps(all=True)) == 4


async def test_a_secret_is_scrubbed_for_descendants_who_cannot_send_it(
    kernel, child, home, monkeypatch
):
    monkeypatch.setenv("TOKEN", "marker-4f1b22c9")

    def config():
        return "token=marker-4f1b22c9"

    worker, tool = child("return await proc.call('config'), proc.secrets"), {"op": "tool"}
    secrets = {"TOKEN": {"hosts": ["api.example.com"]}}
    async with kernel.attach("boss", [config], grants=[SPAWN, tool], secrets=secrets) as proc:
        result = await proc.wait(await proc.spawn(worker, grants=[tool]))
        assert result == (f"token={proc.secrets['TOKEN']}", {})
    assert b"marker-4f1b" not in tables(home)
