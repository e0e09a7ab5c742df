"""Rotation, and a signer outside the store."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import libos
from libos.audit import ssh_agent, succession
from libos.audit.keys import Key
from libos.audit.notes import Verifier
from libos.errors import StoreError
from libos.kernel import backups, custody, permits
from tests.cli.shell import agentctl
from tests.needs import needs_bubblewrap, needs_program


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
    assert permits.public_key(old) != permits.public_key(log.key)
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


@pytest.mark.sqlite
@pytest.mark.parametrize("rotated", [False, True])
def test_a_full_disk_stops_one_action_or_rotation_and_no_later_one(kernel, proc, paid, rotated):
    first, journal = kernel.key(), kernel._journal()
    if rotated:
        rotate()
    key, limit = kernel.key(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limit[1]))  # room for a key, not for a page
    try:
        with pytest.raises(StoreError, match="free space"):
            proc.call_sync("pay", amount=2)
        with pytest.raises(StoreError, match="free space"):
            custody.rotate(journal)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    proc.call_sync("pay", amount=3)
    assert paid == [1, 3]
    assert kernel.verify(first, kernel.head()).key == key
    assert not (journal.store.home / "key.next").exists()


class Agent:
    def __init__(self, folder):
        self.socket, self.key, self.process = folder / "socket", folder / "id", None
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", self.key], check=True)
        self.outside = ssh_agent.outside(str(self.socket), folder / "id.pub")

    def start(self):
        self.process = subprocess.Popen(["ssh-agent", "-Da", self.socket], stdout=subprocess.PIPE)
        self.process.stdout.readline()

    def add(self):
        env = {**os.environ, "SSH_AUTH_SOCK": str(self.socket)}
        subprocess.run(["ssh-add", "-q", self.key], env=env, check=True)

    def stop(self):
        self.process.terminate()
        self.process.communicate()


@pytest.fixture
def agent():
    with tempfile.TemporaryDirectory() as folder:  # a socket's path has to be short
        (agent := Agent(Path(folder))).start()
        yield agent
        agent.stop()


@pytest.mark.slow
@needs_program("ssh-agent")
def test_a_signer_outside_the_store(agent, kernel, proc, paid):
    first = kernel.key()
    with pytest.raises(StoreError, match="does not have the key"):
        rotate(outside=agent.outside)
    assert kernel.key() == first
    agent.add()
    key = rotate(outside=agent.outside)
    proc.call_sync("pay", amount=2)
    assert "seed" not in (kernel._journal().store.home / "key").read_text()
    agent.stop()
    with pytest.raises(StoreError, match=r"can't be reached.*Nothing runs"):
        proc.call_sync("pay", amount=3)
    assert kernel.verify(first).key == key
    agent.start()
    agent.add()
    proc.call_sync("pay", amount=4)
    assert paid == [1, 2, 4]
    with pytest.raises(libos.BadInput, match="--in-store"):
        rotate()
    with pytest.raises(libos.BadInput, match="had that key"):
        rotate(outside=agent.outside)
    with pytest.raises(libos.BadInput, match=r"\.pub file"):
        ssh_agent.outside(str(agent.socket), agent.key)
    assert rotate(inside=True) == kernel.verify(first).key


@pytest.mark.slow
@needs_program("ssh-agent")
@needs_bubblewrap
def test_a_command_does_not_reach_the_signer(agent, tmp_path, monkeypatch):
    agent.add()
    rotate(outside=agent.outside)
    monkeypatch.chdir(tmp_path)
    folder = agent.socket.parent
    script = f"test -f {folder}/id.pub && ! SSH_AUTH_SOCK={agent.socket} ssh-add -l 2>&1"
    for option in ("--expose", "--workspace"):
        assert "Error connecting" in agentctl("exec", option, folder, "sh", "-c", script).stdout


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["verify", "backup"])
def test_a_rotation_as_a_reader_starts_is_no_alarm(kernel, proc, tmp_path, monkeypatch, reader):
    key, load, left = kernel.key(), Key.load, [3]

    def late(store):
        """Between the reader's first look at the log and its look at the key."""
        if store is not kernel._journal().store and store.root == root and left[0]:
            left[0] -= 1
            custody.rotate(kernel._journal())
        return load(store)

    root = kernel._journal().store.root
    monkeypatch.setattr(Key, "load", late)
    if reader == "verify":
        verified = kernel.verify(key)
    else:
        verified = backups.back_up(kernel.place, tmp_path / "backup")
    assert (left, verified.key) == ([0], kernel.key())
