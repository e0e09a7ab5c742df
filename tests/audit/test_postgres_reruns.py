"""Every transaction can be lost or overtaken, and run again, with no trace of the first try."""

import os
import subprocess
import sys
from itertools import count

import pytest

import libos
from libos.audit.postgres import Overtaken
from libos.kernel import journal, lending
from tests.needs import needs_bubblewrap

pytestmark = pytest.mark.slow
CAP = "default: permit\nrules: [{id: cap, effect: deny, op: tool, over: {max: 60, per: 1h}}]"


@pytest.fixture(autouse=True)
def url(postgres, monkeypatch):
    monkeypatch.setenv("LIBOS_DATABASE_URL", url := postgres.url(os.urandom(6).hex()))
    return url


def pay(amount: int):
    return amount


@pytest.fixture
def losing(monkeypatch):
    """The server drops the connection just before the first try at each job's commit."""
    from libos.audit.postgres import PostgresStore

    commit, transact, tries = PostgresStore.commit, journal.Journal._transact, count(1)

    def lose(store):
        if vars(store).pop("doomed", False):
            store.server.ask(f"SELECT pg_terminate_backend({store._session[0]}, 5000)")
        commit(store)

    def attempt(self, jobs, write, *more):
        if write and not getattr(self, "spared", False):
            self.store.doomed = True
            next(tries)
        self.spared = write and getattr(self.store, "doomed", False)
        transact(self, jobs, write, *more)

    monkeypatch.setattr(PostgresStore, "commit", lose)
    monkeypatch.setattr(journal.Journal, "_transact", attempt)
    yield
    assert next(tries) > 3


async def test_children_loans_answers_and_a_new_policy(losing, tmp_path, monkeypatch):
    (policy := tmp_path / "policy.yaml").write_text("default: permit")
    (tmp_path / "kid.py").write_text("async def main(proc, goal):\n    return goal")
    (tmp_path / "kid.yaml").write_text("program: kid.py:main")
    monkeypatch.chdir(tmp_path)
    grants = [{"op": "spawn"}, {"op": "tool"}]
    async with libos.Kernel(policy) as kernel:
        kernel.start("kid.yaml")
        options = {"grants": grants, "session": True, "on_defer": "raise"}
        async with kernel.attach("boss", [pay], **options) as proc:
            for goal in "xy":
                assert await proc.wait(await proc.spawn("kid.yaml", goal)) == goal
            loan = lending.lend(proc, "lent", libos.Action("tool", "far", {}))
            assert loan.step == 5
            policy.write_text("default: defer")
            with pytest.raises(libos.Deferred) as caught:
                for amount in range(100):
                    await proc.keyed(str(amount)).call("pay", amount=amount)
            kernel.approve(caught.value.id)
            assert await proc.keyed(str(amount)).call("pay", amount=amount) == amount
        assert len(kernel.ps(all=True)) == 4 and len(kernel.log("boss")) == 6 + amount
        kernel.verify()


@needs_bubblewrap
def test_a_commands_changes(losing, tmp_path):
    with libos.Kernel() as kernel:
        with kernel.attach(
            "shell", workspace=tmp_path, grants=[{"op": ["exec", "fs.read", "fs.write"]}]
        ) as proc:
            proc.sync(proc.exec("echo once >> notes"))
            assert proc.sync(proc.fs.read("notes")) == "once\n"
        assert len(kernel.log("shell")) == 2
        kernel.verify()


def test_a_lone_writer_sends_one_message_and_still_misses_nothing(monkeypatch):
    from libos.audit.postgres import PostgresStore

    monkeypatch.setattr(libos.limits, "TICK_SECONDS", 5)
    policy, sent, overtaken, send = libos.Policy.parse(CAP), [], [], PostgresStore._exchange
    monkeypatch.setattr(PostgresStore, "_exchange", lambda *trip: sent.append(1) or send(*trip))
    monkeypatch.setattr(Overtaken, "__init__", lambda *_: overtaken.append(1))
    with libos.Kernel(policy) as ours, libos.Kernel(policy) as theirs:
        with theirs.attach("rival", [pay]) as rival, ours.attach("payer", [pay]) as proc:
            for amount in range(59):
                sent.clear()
                proc.call_sync("pay", amount=amount)
            assert len(sent) == 2  # the intent and the outcome
            rival.call_sync("pay", amount=1)
            with pytest.raises(libos.Denied):
                proc.call_sync("pay", amount=1)
            assert overtaken == [1]
        assert [step.verdict for step in ours.log("payer")] == ["permit"] * 59 + ["deny"]
        ours.verify()


def test_a_forked_child_has_a_connection_and_a_lease_of_its_own():
    program = """if True:
        import os, libos
        with libos.Kernel() as kernel, kernel.attach("parent") as parent:
            child = os.fork()
            with kernel.attach("either") as proc:
                for _ in range(30):
                    proc.sync(proc.now())
            if not child:
                kernel.close()
                os._exit(0)
            assert os.wait()[1] == 0 and libos.Kernel().show("parent").owned
            parent.sync(parent.now())
    """
    subprocess.run([sys.executable, "-c", program], check=True)
    with libos.Kernel() as kernel:
        assert [each.steps for each in kernel.ps(all=True)] == [1, 30, 30]
        kernel.verify()


def test_large_values_and_long_keys():
    def echo(text: str):
        return text

    key = "".join(chr(0x20000 + 83 * n) for n in range(libos.limits.KEY_CHARS))
    with libos.Kernel() as kernel:
        with kernel.attach("large", [echo]) as proc:
            for text in [*"'\\$?" * 5, "'\\\0" * 3_000_000]:
                assert (
                    proc.keyed(text[:9000] + os.urandom(4).hex()).call_sync("echo", text=text)
                    == text
                )
            proc.sync(proc.memory.put(key, key * 9))
            assert proc.sync(proc.memory.get(key)) == key * 9
        kernel.verify()


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("reads", [False, True])
def test_a_statement_sees_the_records_that_were_put_before_it(alone, reads):
    with libos.Kernel() as kernel:
        store, log = kernel._journal().store, kernel._journal().log
        with store.lock:
            store.begin_after(log.tree.size - 1, log.seal) if alone else store.begin(write=True)
            at = log.append({"kind": "export"}, b"private", None)
            log.flush()
            store.write("UPDATE records SET payload = NULL WHERE position = ?", [[at]])
            payload = "SELECT payload FROM records WHERE position = ?"
            assert not reads or store.query(payload, [at]) == [(None,)]
            store.commit()
            store.end()
        assert store.query(payload, [at]) == [(None,)]
