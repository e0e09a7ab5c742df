"""A small store with all that a bundle has to deal with, and all that commands show of it."""

import contextlib
import os
import time
from pathlib import Path
from types import SimpleNamespace

import libos
from libos.kernel.custody import rotate

IMAGE = """\
name: {name}
program: agent.py:{name}
tools: [agent.py:pay]
policy: policy.yaml
grants:
  - {{op: tool, target: pay}}
  - {{op: [fs.read, fs.write, spawn], target: "**"}}
  - {{op: [memory.read, memory.write], target: "notes/**"}}
"""
POLICY = """\
default: permit
labels:
  untrusted: [{op: fs.read, target: invoice.txt}]
rules:
  - {id: closed, effect: deny, op: tool, target: pay, args: {to: {eq: old}}}
  - {id: big, effect: defer, op: tool, target: pay, args: {amount: {gt: 100}}}
"""
STRICTER = """\
default: permit
labels:
  untrusted: [{op: fs.read, target: "**"}]
rules:
  - {id: cap, effect: deny, op: tool, target: pay, over: {sum: amount, max: 6, per: 24h}}
  - {id: no-writes, effect: deny, op: fs.write}
"""
PROGRAM = """\
import pathlib, libos
pathlib.Path(__file__).with_name("imported").touch()

def pay(to: str, amount: int, memo: str = "") -> str:
    return f"paid {amount} to {to}"

async def boss(proc, goal):
    await proc.call("pay", to="before-the-child", amount=1)
    await proc.fs.list(".")
    done = await proc.wait(await proc.spawn("clerk.yaml", "settle the invoice"))
    await proc.memory.put("notes/summary", "after-the-child")
    return done

async def clerk(proc, goal):
    to = (await proc.fs.read("invoice.txt")).strip()
    ground = await proc.memory.get("notes/shared")
    await proc.memory.put("notes/paid", f"supplier {to}")
    await proc.fs.write("ledger.txt", f"opening\\npaid {to}\\n")
    try:
        await proc.call("pay", to="old", amount=2, memo=ground)
    except libos.Denied:
        pass
    return await proc.call("pay", to=to, amount=5)
"""


def pay(to: str, amount: int) -> str:
    return f"paid {amount}"


def write_project(folder):
    (folder / "work").mkdir(parents=True)
    files = {f"{name}.yaml": IMAGE.format(name=name) for name in ("boss", "clerk")}
    files |= {"policy.yaml": POLICY, "agent.py": PROGRAM, "work/invoice.txt": "acct7\n"}
    files |= {"work/ledger.txt": "opening\n", "work/untouched.txt": "never-read-content\n"}
    for name, text in files.items():
        (folder / name).write_text(text)
        os.utime(folder / name, (1.7e9, 1.7e9))


def build(folder, home, database="", clock=time.time):
    """Other runs come before and after, one is erased, and the key is rotated on the way."""
    write_project(folder)
    notes = [{"op": "tool", "target": "pay"}, {"op": "memory.write", "target": "notes/**"}]
    with libos.Kernel(folder / "policy.yaml", home, clock, database) as kernel:
        with kernel.attach("stranger", [pay], grants=notes) as proc:
            proc.call_sync("pay", to="another-customer", amount=3)
            proc.sync(proc.memory.put("notes/shared", "common ground"))
        key, early = kernel.key(), kernel.head()
        rotate(kernel._journal())
        boss = kernel.run(folder / "boss.yaml", "close the month", workspace=folder / "work")
        assert boss.result == "paid 5 to acct7", boss.error
        (clerk,) = boss.children
        fork = kernel.fork(clerk, at=3)
        with kernel.attach("forgotten", [pay]) as proc:
            proc.call_sync("pay", to="erased-customer", amount=4)
        kernel.erase("forgotten", yes=True)
        with kernel.attach("waiter", [pay], on_defer="raise", session=True) as proc:
            with contextlib.suppress(libos.Deferred):
                proc.call_sync("pay", to="acct9", amount=500)
    (folder / "imported").unlink(missing_ok=True)
    pids = {"boss": boss.pid, "clerk": clerk, "fork": fork}
    return SimpleNamespace(folder=folder, home=Path(home), key=key, early=early, **pids)


def shown_of(kernel, pid):
    report = kernel.show(pid)
    changes = kernel.diff(pid) if report.workspace else []
    return report, kernel.log(pid), [kernel.patch(change) for change in changes]


def shown(kernel):
    processes = kernel.ps(all=True)
    return {
        "processes": [(it, shown_of(kernel, it.pid)) for it in processes],
        "named": [kernel.find(it.name) for it in processes if it.name in ("boss", "waiter")],
        "unfinished": kernel.newest(10),
        "approvals": kernel.approvals(),
        "objects": [kernel.memory_get(it.key) for it in kernel.memory_list().entries],
        "words": kernel.memory_search("supplier"),
        "what if": kernel.what_if(None, libos.Policy.parse(STRICTER)),
        "key": kernel.key(),
    }
