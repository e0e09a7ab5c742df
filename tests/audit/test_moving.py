"""`agentctl database move`: one name, one key and one history, wherever it is killed."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import pytest

import libos
from libos.audit.store import Place
from libos.kernel import moving

pytestmark = pytest.mark.slow
POLICY = "{default: permit, rules: [{id: big, effect: defer, op: tool, args: {amount: 500}}]}"


def pay(amount: int):
    return f"paid {amount}"


def payer(kernel):
    return kernel.attach("payer", [pay], session=True, on_defer="raise")


def at(url):
    return libos.Kernel(libos.Policy.parse(POLICY), database=url)


@pytest.fixture
def url(postgres):
    return postgres.url(os.urandom(6).hex())


@pytest.fixture
def kept(tmp_path):
    """A store with an apply, an object, a waiting call and a whole stride of records."""
    (work := tmp_path / "work").mkdir()
    (work / "notes").write_text("before")
    with at("") as kernel:
        with kernel.attach("writer", workspace=work, grants=[{"op": "fs.write"}]) as proc:
            proc.sync(proc.fs.write("notes", "after"))
            proc.sync(proc.memory.put("key", "some words"))
        kernel.apply("writer")
        with payer(kernel) as proc:
            for amount in range(40):
                proc.call_sync("pay", amount=amount)
            with suppress(libos.Deferred):
                proc.keyed("big").call_sync("pay", amount=500)
        return kernel.key(), kernel.head()


def goes_on(url, kept):
    with at(url) as kernel:
        kernel.approve(kernel.approvals()[0].id)
        with payer(kernel) as proc:
            assert proc.keyed("big").call_sync("pay", amount=500) == "paid 500"
        kernel.undo("writer")
        assert kernel.verify(*kept).key == kept[0]


def test_it_goes_on_there_and_never_again_here(kept, url, home, tmp_path):
    with at("") as early:
        early.ps()
        command = [sys.executable, "-m", "libos.cli", "database", "move"]
        env = os.environ | {"LIBOS_DATABASE_URL": url}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0 and "still holds all the data" in done.stdout, done.stderr
        for kernel in (early, at("")):
            for use in (kernel.head, kernel.ps, lambda kernel=kernel: kernel.attach("late")):
                with pytest.raises(libos.StoreError, match="has moved"):
                    use()
    assert not (home / "key").exists()
    goes_on(url, kept)
    assert (tmp_path / "work/notes").read_text() == "before"
    again = subprocess.run([*command, "--json"], env=env, capture_output=True, text=True)
    assert json.loads(again.stdout)["key"] == kept[0]
    with pytest.raises(libos.BadInput, match="moved already"):
        moving.move(Place(home, f"{url}_other"))
    with at(url) as kernel:
        kernel.export("payer", tmp_path / "bundle")
        assert str(home / "log.db") in kernel.erase("writer", yes=True).notes[-1]
    with libos.Kernel(evidence=tmp_path / "bundle") as reader:
        reader.verify(kept[0])


def test_what_is_running_or_there_already_stops_it(kept, url, home):
    with at("") as kernel, payer(kernel), pytest.raises(libos.BadInput, match="is running"):
        moving.move(Place(home, url))
    with at(url) as other, other.attach("first"), pytest.raises(libos.BadInput, match="already"):
        moving.move(Place(home, url))
    goes_on("", kept)


KILLED = """
import os, sys, pathlib
from libos.audit import postgres, sqlite, store
from libos.kernel import moving
home, url, owner, name = sys.argv[1:]
def die(*_): os.kill(os.getpid(), 9)
def carry(*given, carry=moving._carry, **more):
    setattr(eval(owner), name, die)
    carry(*given, **more)
moving._carry = carry
moving.move(store.Place(pathlib.Path(home), url))
"""


@pytest.mark.parametrize(
    ("owner", "name", "has_moved"),
    [
        ("sqlite.SqliteStore", "commit", False),
        ("sqlite.SqliteStore", "sync", True),
        ("postgres.PostgresStore", "commit", True),
        ("moving.catalog", "forget", True),
    ],
)
def test_a_kill_leaves_one_store(kept, url, home, owner, name, has_moved):
    assert subprocess.run([sys.executable, "-c", KILLED, home, url, owner, name]).returncode == -9
    if has_moved:
        with pytest.raises(libos.StoreError, match="has moved"):
            at("").attach("late")
    else:
        with at("") as kernel, payer(kernel) as proc:
            proc.call_sync("pay", amount=1)
        moving.move(Place(home, url))
    goes_on(url, kept)
