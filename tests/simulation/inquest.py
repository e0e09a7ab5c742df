"""The checks that come after a run, on a node of their own."""

import asyncio
import json
import sqlite3
from contextlib import closing
from itertools import pairwise

import libos
from tests.simulation import program

SYNC_SECONDS = 0.05
TAMPERINGS = {  # each at a position `?1`, but for those of the tail
    "change": ["UPDATE records SET leaf = CAST(leaf || ' ' AS BLOB) WHERE position = ?1"],
    "drop": ["DELETE FROM records WHERE position = ?1"],
    "reorder": [
        "UPDATE records SET position = -1 WHERE position = ?1",
        "UPDATE records SET position = ?1 WHERE position = ?1 + 1",
        "UPDATE records SET position = ?1 + 1 WHERE position = -1",
    ],
    "truncate": ["DELETE FROM records WHERE position > ?1"],
    "append": [
        """INSERT INTO records SELECT (SELECT max(position) + 1 FROM records), previous, leaf,
        node, mac, payload FROM records WHERE position = ?1"""
    ],
}


def hold(world):
    if world.disk.slowest > SYNC_SECONDS:
        world.complain("Write-ahead", f"a record waited {world.disk.slowest:.3f} s for its sync")
    for check in (_examine, *[_tamper] * (world.rng.random() < 0.08)):
        node = world.boot("inquest", lambda kernel, check=check: check(world, kernel))
        while node.alive:
            world.await_news()


def _examine(world, kernel):
    for pid, traces in world.witness.traces.items():
        retries = world.model.processes[pid].spec["session"]  # a keyed call that had failed
        for before, after in () if retries else pairwise(traces):
            shared = min(len(before), len(after))
            if before[:shared] != after[:shared]:
                world.complain("Faithful", f"{pid} saw {before}, and once resumed, {after}")
    for process in [*world.model.processes.values()]:
        if process.ended == "failed" and not _may_fail(process, world):
            world.complain("No other error", f"{process.pid} failed: {process.said}")
    done = [it for it in world.model.processes.values() if it.ended == "done" and not it.erased]
    if done := [it for it in done if not it.spec["session"]]:
        _replay(world, kernel, world.rng.choice(done))
    if world.scenario.erases:
        world.machine.offset += world.rng.choice([0, 2 * 3600, 2 * 3600])
        world.operator.erase(kernel, world.rng.choice([*world.model.processes.values()]).root)
    _check_log(world, kernel)
    kernel.close()
    world.disk.unplug()
    contents = world.disk.contents()
    if program.SECRET.encode() in contents:
        world.complain("Discreet", "the secret is in the store")
    for job in world.scenario.jobs:
        own = [it for it in world.model.processes.values() if job.word in it.spec["goal"]]
        if job.program in world.operator.erased and all(it.erased for it in own):
            world.counts["check: erased text is gone"] += 1
            if job.word.encode() in contents:
                world.complain("Discreet", f"{job.name} was erased, and its text is in the store")


def _may_fail(process, world):
    return '"strict"' in process.spec["goal"]


def _replay(world, kernel, process):
    pid, witness, size = process.pid, world.witness, len(world.disk.rows)
    own = () if process.spec["image"] else (_playing(process.spec["goal"]), program.TOOLS)
    witness.replayed = trace = []
    world.counts["check: replay"] += 1
    try:
        asyncio.new_event_loop().run_until_complete(kernel.replay_async(pid, *own))
    except libos.Diverged as error:
        world.complain("Faithful", f"the replay of {pid} diverged: {error}")
    for live in witness.traces.get(pid, [])[-1:]:
        if live != trace:
            world.complain("Faithful", f"{pid} saw {live}, and its replay {trace}")
    first = json.loads(process.spec["goal"])[0]
    if first["do"] == "tool" and world.rng.random() < 0.1:
        _replay_changed(world, kernel, pid, first)
    if len(world.disk.rows) != size:
        world.complain("Faithful", f"the replay of {pid} added to the log")
    witness.replayed = None


def _replay_changed(world, kernel, pid, first):
    changed = _playing(json.dumps([first | {"args": first["args"] | {"amount": 777}}]))
    world.counts["check: changed program"] += 1
    try:
        work = kernel.replay_async(pid, changed, program.TOOLS)
        said = asyncio.new_event_loop().run_until_complete(work)
    except libos.Diverged as error:
        said = error
    if not all(part in str(said) for part in ("777", "step 1", f"{first['args']['amount']}")):
        world.complain("Faithful", f"a changed program's replay did not show both actions: {said}")


def _playing(goal):
    async def play(proc, _):
        await program.main(proc, goal)

    return play


def _check_log(world, kernel):
    heads, rows = world.operator.heads, world.disk.rows
    if kernel.verify(head=heads[0] if heads else None).records != len(rows):
        world.complain("Write-ahead", "the store does not have every record that was committed")


def _tamper(world, kernel):
    how = world.rng.choice([*TAMPERINGS])
    key, head = kernel.key(), kernel.head()
    kernel.close()
    world.counts[f"check: tampering, {how}"] += 1
    at = world.rng.randrange(1, len(world.disk.rows) - 1)
    with closing(sqlite3.connect(world.disk.file)) as db, db:
        for sql in TAMPERINGS[how]:
            db.execute(sql, [at])
    other = libos.Kernel(home=world.home)
    attempts = [lambda: other.verify(key, head)]
    attempts += [kernel.head, other.head] if how in ("append", "truncate") else []
    for attempt in attempts:
        try:
            attempt()
        except libos.Tampered:
            continue
        world.complain("Evident", f"nobody noticed: {how} at record {at}")
