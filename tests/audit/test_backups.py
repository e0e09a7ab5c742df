"""A restored store signs under a new name, and repeats nothing without being told to."""

import os
import shutil
import sqlite3
import subprocess
import threading
import time
from contextlib import closing

import pytest

import libos
from libos.audit.sqlite import SCHEMA
from libos.audit.store import Place
from libos.errors import StoreError
from libos.kernel import backups, custody
from tests.needs import needs_program
from tests.test_docs import blocks, shell

pytestmark = pytest.mark.slow
POLICY = "{default: permit, rules: [{id: big, effect: defer, op: tool, args: {amount: 500}}]}"
paid = []


def pay(amount: int) -> None:
    paid.append(amount)


@libos.tool(effect="idempotent")
def order(amount: int) -> None:
    paid.append(amount)


def session(kernel):
    return kernel.attach("payer", tools=[pay, order], session=True, on_defer="raise")


def now():
    return int(time.time() * 1000)


@pytest.fixture
def open_kernel(tmp_path):
    paid.clear()
    (tmp_path / "policy.yaml").write_text(POLICY)
    return lambda place=None: libos.Kernel(
        policy=tmp_path / "policy.yaml",
        **({"home": place.home, "database": place.url} if place else {}),
    )


@pytest.fixture
def elsewhere(tmp_path):
    url = os.environ.get("LIBOS_DATABASE_URL", "")
    return Place(tmp_path / "new", url and f"{url}_new")


def test_a_restored_process_asks_before_it_repeats_an_effect(open_kernel, elsewhere, tmp_path):
    with open_kernel() as kernel, session(kernel) as proc:
        first = kernel.key()
        proc.keyed("one").call_sync("pay", amount=1)
        proc.sync(proc.memory.put("note", "ripe pears"))
        custody.rotate(kernel._journal())
        with pytest.raises(libos.Deferred) as big:
            proc.keyed("big").call_sync("pay", amount=500)
        kernel.approve(big.value.id)
        before = kernel.head()
        backups.back_up(kernel.place, tmp_path / "backup")
        proc.keyed("big").call_sync("pay", amount=500)
        proc.keyed("two").call_sync("pay", amount=2)
        proc.keyed("three").call_sync("order", amount=3)
        after = kernel.head()
        with pytest.raises(libos.BadInput, match="replaces nothing"):
            backups.restore(kernel.place, tmp_path / "backup", now())
        with pytest.raises(libos.BadInput, match="new folder"):
            backups.back_up(kernel.place, tmp_path / "backup")
    modes = {p.name: p.stat().st_mode & 0o777 for p in tmp_path.glob("backup*/*")}
    assert modes == {"log.db": 0o600}
    with pytest.raises(libos.Tampered, match="given head"):
        backups.restore(elsewhere, tmp_path / "backup", now(), key=first, head=after)
    verified, held = backups.restore(elsewhere, tmp_path / "backup", now(), key=first, head=before)
    assert held == [proc.pid] and verified.key.split("+")[0] != first.split("+")[0]
    with open_kernel(elsewhere) as kernel:
        assert kernel.show("payer").state == "paused"
        kernel.resume("payer")
        with session(kernel) as proc:
            proc.keyed("one").call_sync("pay", amount=1)
            for key, tool, amount in (
                ("big", "pay", 500),
                ("two", "pay", 2),
                ("three", "order", 3),
            ):
                with pytest.raises(libos.Deferred, match="restored") as asked:
                    proc.keyed(key).call_sync(tool, amount=amount)
            assert paid == [1, 500, 2, 3]
            kernel.approve(asked.value.id)
            proc.keyed("three").call_sync("order", amount=3)
        with kernel.attach("fresh", tools=[pay]) as proc:
            proc.call_sync("pay", amount=4)
        assert paid[4:] == [3, 4]
        custody.rotate(kernel._journal())
        kernel.verify(verified.key, before)
        with pytest.raises(libos.Tampered, match="restored from a backup"):
            kernel.verify(first)
        with pytest.raises(libos.Tampered, match="given head"):
            kernel.verify(verified.key, after)


def test_backups_while_another_writes_and_a_damaged_one(open_kernel, elsewhere, tmp_path):
    stop = threading.Event()
    with open_kernel() as kernel, session(kernel) as proc:

        def write():
            while not stop.wait(0.002):
                proc.call_sync("pay", amount=1)

        (writer := threading.Thread(target=write)).start()
        try:
            for name in "xyz":
                backups.back_up(kernel.place, tmp_path / name)
        finally:
            stop.set()
            writer.join()
        for name in "xyz":
            with libos.Kernel(evidence=tmp_path / name) as copy:
                copy.verify(kernel.key())
                kernel.verify(head=copy.head())
    with closing(sqlite3.connect(tmp_path / "x/log.db")) as db, db:
        db.execute("UPDATE records SET payload = x'00' WHERE position = 1")
    with pytest.raises(libos.Tampered, match=f"{tmp_path}/x .* record 1"):
        backups.restore(elsewhere, tmp_path / "x", now())
    keys = {
        backups.restore(at, tmp_path / "z", now())[0].key
        for at in (elsewhere, Place(tmp_path / "twin"))
    }
    assert len({key.split("+")[0] for key in keys}) == 2
    with open_kernel(elsewhere) as kernel:
        assert kernel.verify().key in keys


@pytest.mark.sqlite
def test_a_lost_key_and_records_that_only_it_could_check(open_kernel, home, tmp_path):
    with open_kernel() as kernel, session(kernel) as proc, kernel._journal().store.lock:
        proc.call_sync("pay", amount=1)
        subprocess.run(["cp", "-a", home, tmp_path / "copy"], check=True)
    shutil.copytree(tmp_path / "copy", tmp_path / "keyless", ignore=shutil.ignore_patterns("key"))
    with pytest.raises(libos.BadInput, match="--trust-unsigned"):
        backups.take_over(Place(tmp_path / "keyless"), now())
    for name, trust in (("copy", False), ("keyless", True)):
        key = backups.take_over(Place(tmp_path / name), now(), trust_unsigned=trust)[0].key
        with open_kernel(Place(tmp_path / name)) as kernel:
            assert kernel.verify(key).key == kernel.key()


@needs_program("pg_restore")
def test_a_restored_dump_takes_no_record_until_it_has_a_new_name(open_kernel, postgres, home):
    original = Place(home, postgres.url("dumped"))
    with open_kernel(original) as kernel, session(kernel) as proc:
        proc.call_sync("pay", amount=1)
        first = kernel.key()
    for old, new in (("postgres", "second"), ("second", "third")):
        to = f"-h {postgres.folder} -U postgres"
        script = f"pg_dump {to} -Fc -n libos_dumped {old} | pg_restore {to} -d {new}"
        subprocess.run(["sh", "-ec", f"createdb {to} {new}; {script}"], check=True)
        place = Place(home, original.url.replace("/postgres?", f"/{new}?"))
        with open_kernel(place) as kernel, pytest.raises(StoreError, match="--in-place"):
            kernel.attach("next")
        verified, held = backups.take_over(place, now())
        with open_kernel(place) as kernel:
            with kernel.attach("next", tools=[pay]) as other:
                other.call_sync("pay", amount=2)
            assert held == [proc.pid] and kernel.verify(verified.key).key != first
            store = kernel._journal().store
            with pytest.raises(StoreError, match="append-only"):
                store.query("UPDATE records SET mac = mac")
    with open_kernel(original) as kernel:
        assert kernel.verify(first, kernel.head()).key == first


def test_every_table_is_copied_or_makes_itself():
    tables = {sql.split("TABLE ")[1].split()[0] for sql in SCHEMA if "TABLE " in sql}
    assert tables == {*backups.TABLES, "words", "tallies"}


@pytest.mark.sqlite
@needs_program("ssh-agent")
def test_the_page(tmp_path):
    script = "trap 'kill $(jobs -p); wait' EXIT\n" + "".join(blocks("docs/keys.md", "sh"))
    printed = shell(script, tmp_path)
    assert printed.count("The log verifies") == 3 and "Restored" in printed


PROGRAM = """
def pay(amount: int) -> None:
    with open("ledger", "a") as ledger:
        ledger.write(f"{amount}\\n")

async def main(proc, goal):
    if goal == "child":
        return await proc.call("pay", amount=2)
    await proc.call("pay", amount=1)
    await proc.ask("Go on?")
    await proc.wait(await proc.spawn("agent.yaml", "child"))
"""


def test_a_child_that_a_restored_program_spawns_again_asks_too(elsewhere, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent.py").write_text(PROGRAM)
    (tmp_path / "agent.yaml").write_text(
        "{name: payer, program: 'agent.py:main', tools: ['agent.py:pay'], grants: "
        "[{op: tool, target: pay}, {op: ask}, {op: spawn, target: payer}]}"
    )
    with libos.Kernel() as kernel:
        pid = kernel.run("agent.yaml").pid
        kernel.answer(kernel.approvals()[0].id, "yes")
        backups.back_up(kernel.place, tmp_path / "backup")
        assert kernel.resume(pid).state == "done"
    backups.restore(elsewhere, tmp_path / "backup", now())
    with libos.Kernel(home=elsewhere.home, database=elsewhere.url) as kernel:
        kernel.resume(pid)
        [request] = kernel.approvals()
        assert (request.rules, request.args) == (["restored-store"], {"amount": 2})
        kernel.verify()
    assert (tmp_path / "ledger").read_text() == "1\n2\n"


def test_a_restored_token_is_paused_and_then_its_new_sessions_ask(elsewhere, tmp_path):
    from libos.console import sessions, tokens

    with libos.Kernel() as kernel:
        grants = [{"op": "tool", "target": "pay"}]
        holder, token = tokens.create(kernel, "shop", ["agent"], 3_600_000, grants=grants)
        backups.back_up(kernel.place, tmp_path / "backup")
    backups.restore(elsewhere, tmp_path / "backup", now())
    with libos.Kernel(home=elsewhere.home, database=elsewhere.url) as kernel:
        assert tokens.holder_of(journal := kernel._journal(), token).state == "paused"
        kernel.resume(holder.id)
        assert sessions.enter(journal, holder, "later")[0].restored
