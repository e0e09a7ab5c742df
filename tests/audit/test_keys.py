"""Rotation, and a signer outside the store."""

import subprocess
import sys

import pytest

import libos
from libos.audit import succession
from libos.audit.keys import Key
from libos.audit.notes import Verifier
from libos.errors import StoreError
from libos.kernel import custody


@pytest.fixture
def paid():
    return []


@pytest.fixture
def kernel():
    with libos.Kernel() as kernel:
        yield kernel


@pytest.fixture
def proc(kernel, paid):
    def pay(amount: int) -> None:
        paid.append(amount)

    with kernel.attach("payer", tools=[pay]) as proc:
        proc.call_sync("pay", amount=1)
        yield proc


def rotate(**how):
    with libos.Kernel() as other:
        return custody.rotate(other._journal(), **how)


def test_a_live_writer_follows_rotations_and_so_does_an_old_public_key(kernel, proc):
    store = kernel._journal().store
    first, head, seed = kernel.key(), kernel.head(), kernel._journal().log.key.data["seed"]
    keys = [first, rotate(), rotate()]
    assert kernel.key() == keys[-1]
    proc.call_sync("pay", amount=2)
    for key in keys:
        assert kernel.verify(key, head).key == keys[-1]
    assert [step.args for step in kernel.log("payer")] == [{"amount": 1}, {"amount": 2}]
    assert seed not in "".join(path.read_text() for path in store.home.glob("key*"))
    records = succession.key_records(store)
    assert [*map(str, succession.follow(Verifier.parse(first), records))] == keys
    (at, leaf), thief = records[0], str(Key.make().signer.verifier)
    for forged in ((at + 1, leaf), (at, leaf | {"key": thief}), (at, leaf | {"handover": head})):
        with pytest.raises(ValueError, match=f"record {forged[0]}"):
            succession.follow(Verifier.parse(first), [forged])


def test_an_old_secret_seals_and_signs_nothing_new(kernel, proc):
    log = kernel._journal().log
    first, old = kernel.key(), log.key
    rotate()
    proc.call_sync("pay", amount=2)
    with pytest.raises(libos.Tampered, match="given head"):
        kernel.verify(first, old.signer.sign_head(log.tree.size, log.tree.root()))
    assert old.seal(1, b"", b"") == log.key.seal(1, b"", b"")
    assert old.seal(log.tree.size, b"", b"") != log.key.seal(log.tree.size, b"", b"")


def test_a_machine_without_the_new_key_stops_until_it_has_it(kernel, proc, paid):
    path = kernel._journal().store.home / "key"
    with kernel._journal().store.lock:
        old = path.read_bytes()
        rotate()
        new = path.read_bytes()
        path.write_bytes(old)
    with pytest.raises(StoreError, match="Copy that file"):
        proc.call_sync("pay", amount=2)
    path.write_bytes(new)
    proc.call_sync("pay", amount=3)
    assert paid == [1, 3]


KILLED = """
import os, sys, libos
from libos.kernel import custody
journal, left = libos.Kernel()._journal(), int(sys.argv[1])
def counted(function):
    def call(*args):
        global left
        if (left := left - 1) == 0:
            os.kill(os.getpid(), 9)
        return function(*args)
    return call
os.fsync, os.replace = counted(os.fsync), counted(os.replace)
journal.store.commit, journal.store.sync = map(counted, (journal.store.commit, journal.store.sync))
custody.rotate(journal)
"""


@pytest.mark.slow
def test_kill_9_at_each_step_of_a_rotation(kernel, proc):
    first, home, rotated = kernel.key(), kernel._journal().store.home, set()
    for step in range(1, 30):
        before = kernel.key()
        if not (status := subprocess.run([sys.executable, "-c", KILLED, str(step)]).returncode):
            break
        assert status == -9
        rotated.add(kernel.verify(first).key != before)
        proc.call_sync("pay", amount=step)
        assert Verifier.parse(kernel.key()).open_head(kernel.head())
        assert kernel.key() in (home / "key").read_text()
    assert (status, rotated) == (0, {False, True})
