"""A PostgreSQL store when its server, connections or nodes fail, and when it is misnamed."""

import asyncio
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import pytest

import libos
from libos.kernel.remote import RemoteJournal
from tests.postgres import Server

pytestmark = pytest.mark.slow
CAP = "default: permit\nrules: [{id: cap, effect: deny, op: tool, over: {max: 150, per: 1h}}]"


@pytest.fixture
def url(postgres, monkeypatch):
    monkeypatch.setenv("LIBOS_DATABASE_URL", url := postgres.url(os.urandom(6).hex()))
    monkeypatch.setenv("LIBOS_LEASE", "1s")
    return url


@pytest.fixture
def sql(url):
    import psycopg

    address, store = url.split("&store=")
    with psycopg.connect(address, autocommit=True, options=f"-csearch_path=libos_{store}") as db:
        yield db.execute


class Cutter:
    """Passes connections on to the server, and cuts one at every so many commits of records."""

    def __init__(self, server, folder, every, delivered):
        self.cuts, self._commits, self._every, self._delivered = 0, 0, every, delivered
        self.held = []  # if `delivered` is None, for the test to pass on
        self._server, self._listener = (
            server.folder / ".s.PGSQL.5432",
            socket.socket(socket.AF_UNIX),
        )
        self._listener.bind(str(folder / self._server.name))
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        with suppress(OSError), client, socket.socket(socket.AF_UNIX) as server:
            server.connect(str(self._server))
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 20):
                alone = b"\0follow\0" in data and b'"kind":' in data
                locked = data.endswith(b"COMMIT\0") and b"EXECUTE follow" in data
                commits = source is client and (alone or locked)
                self._commits += commits
                cuts = commits and not self._commits % self._every
                if self._delivered or not cuts:
                    (server if source is client else client).sendall(data)
                if cuts:
                    self.cuts += 1
                    self.held += [(server.dup(), data)] if self._delivered is None else []
                    return

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


async def crowd(kernel, paid, agents=10, calls=20):
    async def pay(who: int, n: int):
        paid.append((who, n))

    async def agent(who):
        async with kernel.attach(f"agent {who}", [pay]) as proc:
            for n in range(calls):
                with suppress(libos.Denied):
                    await proc.call("pay", who=who, n=n)
                await proc.memory.put("n", n)

    await asyncio.gather(*map(agent, range(agents)))


def check_crowd(kernel, paid):
    steps = [step for each in kernel.ps(all=True) for step in kernel.log(each.pid)]
    done = [(it.args["who"], it.args["n"]) for it in steps if (it.op, it.outcome) == ("tool", "ok")]
    assert sorted(paid) == sorted(set(done)) and len(paid) == 150 and len(steps) == 400
    assert {each.state for each in kernel.ps(all=True)} == {"done"}
    kernel.verify()


@pytest.mark.parametrize("delivered", [True, False])
async def test_a_connection_dropped_in_mid_commit(postgres, url, tmp_path_factory, delivered):
    folder, paid = tmp_path_factory.mktemp("s"), []
    with libos.Kernel() as direct, direct.attach("first") as proc:
        proc.close()
    cutter = Cutter(postgres, folder, 5, delivered)
    through = url.replace(str(postgres.folder), str(folder))
    async with libos.Kernel(libos.Policy.parse(CAP), database=through) as kernel:
        await crowd(kernel, paid)
    cutter.close()
    assert cutter.cuts > 10
    with libos.Kernel() as kernel:
        check_crowd(kernel, paid)


@pytest.mark.parametrize("delivered", [True, False, None])
def test_a_lone_writers_one_message_is_lost_or_late(
    postgres, url, tmp_path_factory, monkeypatch, delivered
):
    def pay(n: int):
        paid.append(n)

    def and_then_it_arrives(journal, has_landed=RemoteJournal._has_landed):
        landed = has_landed(journal)
        for server, data in cutter.held:
            with server, suppress(OSError):
                server.sendall(data)
                server.recv(1)
        return landed

    monkeypatch.setattr(libos.limits, "TICK_SECONDS", 5)
    monkeypatch.setattr(RemoteJournal, "_has_landed", and_then_it_arrives)
    cutter, paid = Cutter(postgres, folder := tmp_path_factory.mktemp("s"), 41, delivered), []
    with libos.Kernel(database=url.replace(str(postgres.folder), str(folder))) as kernel:
        with kernel.attach("payer", [pay]) as proc:
            for n in range(45):
                proc.call_sync("pay", n=n)
        assert [step.outcome for step in kernel.log("payer")] == ["ok"] * 45
        kernel.verify()
    cutter.close()
    assert paid == [*range(45)] and cutter.cuts == 2


async def test_nothing_runs_while_the_server_is_down_and_then_all_carries_on(monkeypatch):
    paid = []
    with Server() as server:
        monkeypatch.setenv("LIBOS_LEASE", "1s")
        async with libos.Kernel(libos.Policy.parse(CAP), database=server.url()) as kernel:
            work = asyncio.create_task(crowd(kernel, paid))
            while len(paid) < 50:
                await asyncio.sleep(0)
            server.stop()
            await asyncio.sleep(0.2)  # the loop still turns, and what was admitted finishes
            before = len(paid)
            await asyncio.sleep(1.2)
            assert len(paid) == before < 150 and not work.done()
            server.start()
            await work
            check_crowd(kernel, paid)
            monkeypatch.setattr(kernel._journal().store.server, "patience", 0.1)
            server.stop()
            with pytest.raises(libos.StoreError, match="unreachable"):
                kernel.attach("late")


NODE = """
import libos
def pay(n: int):
    print("paying", n)
    input()
with libos.Kernel() as kernel, kernel.attach("payer", [pay], session=True) as proc:
    try:
        for n in range(2):
            proc.keyed(str(n)).call_sync("pay", n=n)
    except libos.Stopped:
        print("fenced")
"""


def test_a_frozen_node_is_fenced_and_its_open_call_may_still_land(url):
    def pay(n: int): ...

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", NODE], **pipes) as node, ExitStack() as stack:
        stack.callback(node.kill)
        assert node.stdout.readline() == "paying 0\n"
        kernel = stack.enter_context(libos.Kernel())
        time.sleep(1.5)
        assert kernel.show("payer").owned
        node.send_signal(signal.SIGSTOP)
        with kernel.attach("payer", [pay], session=True, on_defer="raise") as proc:
            with pytest.raises(libos.Deferred, match="may still"):
                proc.keyed("0").call_sync("pay", n=0)
            node.send_signal(signal.SIGCONT)
            assert node.communicate("\n")[0] == "fenced\n"
            proc.keyed("0").call_sync("pay", n=0)
        assert [step.outcome for step in kernel.log("payer")] == ["ok"]
        kernel.verify()


def test_a_node_that_freezes_with_the_lock_loses_it(url):
    with libos.Kernel() as frozen, libos.Kernel() as other:
        store = frozen._journal().store
        with pytest.raises(libos.StoreError), store.transaction(write=True):
            store.query("SELECT 1")
            with other.attach("meanwhile"):
                pass
        assert len(frozen.ps(all=True)) == 1


def test_an_approval_wakes_its_caller_by_notification(url, monkeypatch):
    from libos.kernel.leases import Leases

    def pay():
        return "paid"

    monkeypatch.setattr(Leases, "news", lambda self: (self._keep(), self._news))  # no polling
    with libos.Kernel(libos.Policy.parse("default: defer")) as kernel, libos.Kernel() as desk:
        watch = libos.Watch(request=lambda it: threading.Timer(0.2, desk.approve, [it.id]).start())
        with kernel.attach("payer", [pay], watch=watch) as proc:
            assert proc.call_sync("pay") == "paid"


def test_stores_of_one_database_see_nothing_of_each_other(postgres, url, sql):
    other = postgres.url("another_tenant")
    with libos.Kernel() as ours, libos.Kernel(database=other) as theirs, ours.attach("x\0'\\"):
        assert theirs.ps() == [] and not theirs.place.exists()
        with theirs.attach("y" * 20_000):
            assert len(ours.ps()) == len(theirs.ps()) == 1
        assert ours.key() != theirs.key()
        ours.verify(), theirs.verify()


def agentctl(*words):
    command = [sys.executable, "-m", "libos.cli", *words]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_runtimes_role_can_not_change_a_leaf(url, sql):
    import psycopg

    sql(f"CREATE ROLE {(role := f'run_{os.urandom(4).hex()}')} LOGIN")
    assert agentctl("database", "migrate", "--role", role).returncode == 0
    with libos.Kernel(database=url.replace("postgres@", f"{role}@")) as kernel:
        with kernel.attach("payer") as proc:
            proc.sync(proc.memory.put("key", "some words"))
        changes = ["UPDATE records SET leaf = ''", "DELETE FROM records", "TRUNCATE records"]
        for who, more in (("NONE", []), (role, ["DROP TABLE records", "DELETE FROM about"])):
            sql(f"SET ROLE {who}")
            for change in (*changes, *more):
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    sql(change)
        kernel.verify()


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE records SET payload = 'x' WHERE position = 1",
        "DELETE FROM records WHERE position = 2",
        "UPDATE records SET leaf = leaf || ' ' WHERE position = 2",
        "UPDATE processes SET state = 'ready'",
        "UPDATE words SET terms = '{planted}'",
    ],
)
def test_what_its_owner_alters_fails_verification(url, sql, change):
    with libos.Kernel() as kernel, kernel.attach("payer") as proc:
        proc.sync(proc.memory.put("key", "some words"))
    sql(f"DROP TRIGGER append_only ON records; {change}")
    with pytest.raises(libos.Tampered):
        libos.Kernel().verify()


def test_a_newer_format_and_a_missing_key_are_refused(url, sql, tmp_path):
    with libos.Kernel() as kernel, kernel.attach("payer"):
        pass
    with pytest.raises(libos.StoreError, match=r"key .*can't be read"):
        libos.Kernel(home=tmp_path).ps()
    sql("UPDATE about SET version = 99")
    with pytest.raises(libos.StoreError, match="has format 99"):
        libos.Kernel().ps()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("postgresql://nobody:hunter2@/postgres?host={}", 'role "nobody" does not exist'),
        ("postgresql://postgres@/nothing?host={}&password=hunter2", "does not exist"),
        ("postgresql://postgres:hunter2@/postgres?host={}/gone", "Check the server"),
        ("postgresql://postgres:x@hunter2@/postgres?host={}", "can't be read"),
        ("postgresql://postgres:hunter2/x@/postgres?host={}", "can't be read"),
        ("postgresql://postgres:hunter2%zz@/postgres?host={}", "can't be read"),
        ("mysql://postgres:hunter2@/postgres", "can't be read"),
        ("postgresql://postgres:hunter2@/postgres?host={}&store=A;B", "store= takes"),
    ],
)
def test_a_wrong_url_shows_no_password(postgres, wrong, message):
    with pytest.raises(libos.LibosError, match=message) as caught:
        libos.Kernel(database=wrong.format(postgres.folder)).ps()
    assert "hunter2" not in str(caught.value) and caught.value.__cause__ is None
