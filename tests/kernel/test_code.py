import asyncio

import pytest

import libos

pytestmark = pytest.mark.slow
GRANTS = "grants: [{op: code}, {op: tool, target: pay}, {op: [fs.read, fs.write], target: 'd/**'}]"


def coding(image, source, timeout=None):
    run = f"result = await proc.code({source!r}, timeout={timeout})"
    return image(f"{run}\nreturn result.stdout, result.error", GRANTS)


def test_a_guest_chains_tools_and_files_through_the_gate(kernel, image, write):
    write("d/amount", "7")
    source = """import libos
libos.fs.write("d/out", libos.call("pay", to="a", amount=int(libos.fs.read("d/amount"))))
try:
    libos.fs.read("agent.py")
except libos.Denied as error:
    print(libos.fs.read("d/out"), error)"""
    report = kernel.run(coding(image, source))
    assert report.result == ("paid 7 No grant allows this fs.read action.\n", None)
    assert [step.parent for step in kernel.log(report.pid)] == [None, 1, 1, 1, 1, 1]
    assert kernel.replay(report.pid).result == report.result


def test_interrupted_code_runs_again_against_its_childrens_records(careful, image, ledger):
    source = """import libos, random, time
for amount in (1, 500, 2):
    print(libos.call("pay", to=f"{random.random()}-{time.time()}", amount=amount))"""
    report = careful.run(coding(image, source))
    assert (report.state, len(ledger())) == ("waiting", 1)
    careful.approve(report.requests[0].id)
    assert careful.resume(report.pid).result == ("paid 1\npaid 500\npaid 2\n", None)
    assert [row.split()[1] for row in ledger()] == ["1", "500", "2"]


async def test_waiting_for_a_childs_approval_stops_the_timer(careful, pay):
    async with careful.attach("a", [pay], grants=[{"op": ["code", "tool"]}]) as proc:
        await proc.code("")
        source = "import libos; print(libos.call('pay', to='a', amount=500))"
        call = asyncio.create_task(proc.code(source, timeout=1))
        while not careful.approvals():
            await asyncio.sleep(0.01)
        await asyncio.sleep(1.2)
        careful.approve(careful.approvals()[0].id)
        assert (await call).stdout == "paid 500\n"


async def test_cancelling_code_stops_it_and_withdraws_its_childs_request(careful, pay, paid):
    async with careful.attach("a", [pay], grants=[{"op": ["code", "tool"]}]) as proc:
        call = asyncio.create_task(proc.code("import libos; libos.call('pay', to='a', amount=500)"))
        while not careful.approvals():
            await asyncio.sleep(0.01)
        call.cancel()
        await asyncio.wait([call])
        while proc.run.performing:
            await asyncio.sleep(0.01)
    assert (careful.approvals(), paid) == ([], [])
    assert [step.outcome for step in careful.log(proc.pid)] == ["cancelled", "cancelled"]


async def test_an_approval_of_code_is_bound_to_the_files_that_it_would_see(open_kernel, folder):
    policy = libos.Policy.parse("default: permit\nrules: [{id: c, effect: defer, op: code}]")
    kernel, grants = open_kernel(policy), [{"op": ["code", "fs.write"]}]
    async with kernel.attach("a", grants=grants, workspace=folder, on_defer="raise") as proc:
        for content in ("harmless", "swapped"):
            await proc.fs.write("script", content)
            with pytest.raises(libos.Deferred) as caught:
                await proc.code("print(1)")
            kernel.approve(caught.value.id)
        assert (await proc.code("print(1)")).ok


async def test_bad_arguments_start_no_sandbox(kernel):
    async with kernel.attach("a", grants=[{"op": "code"}]) as proc:
        for arguments in ({"language": "cobol"}, {"timeout": -1}, {"timeout": "1"}):
            with pytest.raises(libos.InvalidCall):
                await proc.code("", **arguments)
