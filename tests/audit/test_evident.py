"""Evident: what is done to a store without its key shows."""

import json
import os
import shutil
import stat
import subprocess
import sys

import pytest

import libos
from tests.stores import alter, on_postgres, own_folder


def pay(amount: int) -> str:
    return f"paid {amount}"


def fill(calls=4):
    with libos.Kernel() as kernel:
        with kernel.attach("payer", tools=[pay]) as proc:
            for amount in range(calls):
                proc.call_sync("pay", amount=amount)
        return proc.pid, kernel.key(), kernel.head()


def verify(**given):
    with libos.Kernel() as kernel:
        return kernel.verify(**given)


LAST = "(SELECT max(position) FROM records)"
APPEND = f"""INSERT INTO records SELECT position + 1, position, leaf, node, mac, payload
    FROM records WHERE position = {LAST};"""
ALTERATIONS = {
    "a verdict": "UPDATE records SET leaf = CAST(replace(leaf, 'permit', 'denied') AS BLOB);",
    "a leaf's type": "UPDATE records SET leaf = 7 WHERE position = 4;",
    "a payload": "UPDATE records SET payload = payload || x'00' WHERE position = 4;",
    "a removed payload": "UPDATE records SET payload = NULL WHERE position = 4;",
    "a dropped record": "DELETE FROM records WHERE position = 4;",
    "the last record": f"DELETE FROM records WHERE position = {LAST};",
    "the order": """UPDATE records SET position = -1 WHERE position = 3;
        UPDATE records SET position = 3 WHERE position = 5;
        UPDATE records SET position = 5 WHERE position = -1;""",
    "an appended record": APPEND,
    "a tree hash": "UPDATE records SET node = zeroblob(32) WHERE position = 2;",
    "a link": "UPDATE records SET previous = 2 WHERE position = 5;",
    "the head": "UPDATE head SET note = replace(note, char(10) || '1', char(10) || '2');",
    "no head": "DELETE FROM head;",
    "a blob": "UPDATE blobs SET data = 'default: deny';",
    "no blob": "DELETE FROM blobs;",
    "a process's state": "UPDATE processes SET state = 'ready';",
    "a hidden process": "DELETE FROM processes;",
    "an invented request": "INSERT INTO requests VALUES ('abc', 'def');",
}
POSTGRES = {  # the same, as it has to be told
    "a verdict": """UPDATE records
        SET leaf = replace(encode(leaf, 'escape'), 'permit', 'denied')::BYTEA""",
    "a leaf's type": "UPDATE records SET leaf = '7' WHERE position = 4",
    "a payload": "UPDATE records SET payload = payload || '0' WHERE position = 4",
    "a tree hash": "UPDATE records SET node = sha256(node) WHERE position = 2",
    "the head": r"UPDATE head SET note = replace(encode(note, 'escape'), E'\n1', E'\n2')::BYTEA",
}


def damage(home, name):
    alter(home, (ALTERATIONS | (POSTGRES if on_postgres() else {}))[name])


@pytest.mark.parametrize("name", ALTERATIONS)
@pytest.mark.parametrize("secret", ["with the secret key", "with the public key alone"])
def test_every_alteration_fails_verification(home, name, secret):
    _, key, _ = fill()
    if secret.endswith("alone"):
        (own_folder(home) / "key").unlink()
    assert verify(key=key).records == 12
    damage(home, name)
    with pytest.raises(libos.Tampered):
        verify(key=key)


@pytest.mark.parametrize("name", ["an appended record", "the last record", "the head", "no head"])
def test_a_writer_never_signs_over_an_altered_tail(home, name):
    fill()
    damage(home, name)
    before = alter(home, "SELECT * FROM head")
    with pytest.raises(libos.Tampered, match="damaged or was altered"):
        fill()
    assert alter(home, "SELECT * FROM head") == before


@pytest.mark.parametrize("name", ["an appended record", "the last record"])
def test_a_writer_that_is_running_stops_too(home, name):
    ran = []
    kernel = libos.Kernel()
    proc = kernel.attach("payer")
    guarded = proc.guard(libos.tool(name="note")(lambda: ran.append(1)))
    guarded()
    kernel.head()
    damage(home, name)
    with pytest.raises(libos.Tampered):
        guarded()
    with pytest.raises(libos.Tampered):
        kernel.close()
    assert ran == [1]


@pytest.mark.sqlite
def test_a_rollback_shows_only_against_a_head_kept_elsewhere(home, tmp_path):
    _, key, early = fill()
    shutil.copytree(home, tmp_path / "earlier")
    _, _, head = fill(calls=0)  # three more records
    assert verify(key=key, head=head).caveats == []
    assert verify(key=key, head=early).caveats == [
        "The given head does not cover the last 3 records."
    ]
    shutil.rmtree(home)
    shutil.copytree(tmp_path / "earlier", home)
    assert "truncation, a rollback or a rewrite" in verify(key=key).caveats[0]
    with pytest.raises(libos.Tampered, match="has 12 records, but the given head signs 15"):
        verify(key=key, head=head)
    fill(calls=5)  # the key's holder writes another history
    with pytest.raises(libos.Tampered, match="differ from the given head"):
        verify(key=key, head=head)


def test_another_stores_key_or_head_is_refused(tmp_path):
    with libos.Kernel(home=tmp_path, database="") as other, other.attach("other"):
        key, head = other.key(), other.head()
    fill()
    with pytest.raises(libos.Tampered, match="another key"):
        verify(key=key)
    with pytest.raises(libos.Tampered, match="not signed by"):
        verify(head=head)
    with pytest.raises(libos.BadInput, match="key"):
        verify(key="hello")


def test_an_index_gives_no_authority(home):
    policy = libos.Policy.parse("default: defer")
    with libos.Kernel(policy) as kernel:
        with pytest.raises(libos.Deferred), kernel.attach("a", [pay], on_defer="raise") as proc:
            proc.call_sync("pay", amount=1)
    alter(home, "DELETE FROM requests; UPDATE processes SET state = 'ready';")
    with libos.Kernel(policy) as kernel, pytest.raises(libos.Deferred):
        with kernel.attach("a", [pay], resume=True, on_defer="raise") as proc:
            proc.call_sync("pay", amount=1)


def test_a_record_is_checked_when_it_is_used(home):
    pid, _, _ = fill()
    alter(home, "UPDATE records SET payload = substr(payload, 2) WHERE position = 1;")
    with libos.Kernel() as kernel, pytest.raises(libos.Tampered, match="record 1"):
        kernel.show(pid)


def test_leaves_are_sorted_json_of_strings_and_integers_and_hold_no_payload(home):
    def plain(value):
        inner = value.values() if isinstance(value, dict) else value
        return (
            all(map(plain, inner)) if isinstance(value, dict | list) else type(value) in (str, int)
        )

    fill()
    for (line,) in alter(home, "SELECT leaf FROM records"):
        leaf = json.loads(line)
        assert json.dumps(leaf, sort_keys=True, separators=(",", ":")).encode() == line
        assert plain(leaf)
        assert b"amount" not in line and b"paid" not in line and b"payer" not in line


def test_the_store_is_private_and_made_only_by_a_write(home):
    with libos.Kernel() as kernel:
        assert kernel.ps() == kernel.approvals() == []
        for read in (kernel.key, kernel.head, kernel.verify, lambda: kernel.log("ab")):
            with pytest.raises(libos.BadInput, match="no store"):
                read()
        assert not home.exists()
        mask = os.umask(0)
        try:
            kernel.attach("first")
        finally:
            os.umask(mask)
        assert {stat.S_IMODE(path.stat().st_mode) for path in [home, *home.rglob("*")]} == {
            0o700,
            0o600,
        }


@pytest.mark.sqlite
def test_a_newer_format_a_broken_file_and_a_lost_key_are_refused_and_left_alone(home):
    fill()
    key = (home / "key").read_text()
    (home / "key").unlink()
    with pytest.raises(libos.StoreError, match="key"):
        fill()
    assert not (home / "key").exists()
    (home / "key").write_text(key)
    alter(home, "PRAGMA user_version = 2")
    with pytest.raises(libos.StoreError, match=r"format 2.*Upgrade libos"):
        fill()
    (home / "log.db").write_bytes(b"not a database" * 500)
    with pytest.raises(libos.Tampered, match="damaged"):
        fill()
    assert (home / "log.db").read_bytes() == b"not a database" * 500


@pytest.mark.slow
def test_several_os_processes_write_one_log_from_its_first_record(home):
    program = """if True:
        import libos
        def note(n: int): return n
        with libos.Kernel() as kernel, kernel.attach("writer", tools=[note]) as proc:
            assert [proc.call_sync("note", n=n) for n in range(150)] == list(range(150))
    """
    writers = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    verified = verify()
    assert verified.records == verified.signed == 1 + 4 * (3 + 2 * 150)
