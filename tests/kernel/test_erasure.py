import os
import sqlite3
from contextlib import closing

import pytest

import libos
from libos.errors import Tampered

pytestmark = pytest.mark.slow
MARK = "zqxvoltaire"
ALL = [{"op": op, "target": "**"} for op in ("fs.read", "fs.write", "memory.read", "memory.write")]
GRANTS = [*ALL, {"op": "tool", "target": "*"}]


@pytest.fixture
def holders(home, request):
    """The files of the store that have this text in their name or bytes."""

    def holders(text=MARK):
        files = [*home.rglob("*")]
        if os.environ.get("LIBOS_DATABASE_URL"):
            import psycopg

            from libos.audit.server import Server

            with Server(os.environ["LIBOS_DATABASE_URL"]).connect() as db:
                db.execute("CHECKPOINT")
                sql = """WITH own AS (SELECT oid, reltoastrelid FROM pg_class
                        WHERE relnamespace = current_schema()::regnamespace)
                    SELECT current_setting('data_directory') || '/' || pg_relation_filepath(oid)
                    FROM (SELECT oid FROM own UNION SELECT reltoastrelid FROM own) it"""
                files += [home / path for (path,) in psycopg.Cursor(db).execute(sql) if path]
        word = text.encode()
        return [it for it in files if text in it.name or (it.is_file() and word in it.read_bytes())]

    return holders


def visit(kernel, pay, who=MARK, **options):
    options = {"goal": f"help {who}", "context": {"customer": who}, **options}
    with kernel.attach(f"chat-{who}", [pay], grants=GRANTS, **options) as proc:
        proc.keyed(f"key-{who}").call_sync("pay", to=who, amount=5)
    return proc.pid


def test_the_text_goes_and_every_reader_says_so(kernel, open_kernel, pay, holders):
    pid, other, watcher = visit(kernel, pay), visit(kernel, pay, "someone"), open_kernel()
    assert watcher.log(pid)[0].args["to"] == MARK
    key, head = kernel.key(), kernel.head()
    assert (kernel.erase(pid).processes, bool(holders())) == ([pid], True)

    assert kernel.erase(pid, yes=True, by="dana").done
    assert not holders()
    assert holders("someone")
    for reader in (kernel, watcher, open_kernel()):
        assert [it.name for it in reader.ps(all=True)] == ["(erased)", "chat-someone"]
        report, [step] = reader.show(pid), reader.log(pid)
        assert (report.state, report.spent["calls"], bool(report.erased)) == ("done", 1, True)
        assert (step.target, step.verdict, step.outcome) == ("(erased)", "permit", "ok")
        assert MARK not in repr((report, step))
        assert reader.approvals() == reader.approvals(pid) == []
        denying = libos.Policy.parse("default: deny")
        assert [it.pid for it in reader.what_if(None, denying)] == [other]
        for needs_it in (reader.replay, reader.fork, reader.diff, reader.resume_detached):
            with pytest.raises(libos.BadInput, match=r"erased on .* steps 1 to 1|already done"):
                needs_it(pid)
        with pytest.raises(libos.Erased):
            reader.what_if(pid, denying)
    assert kernel.verify(key, head).records
    assert kernel.erase(pid, yes=True).processes == []


@pytest.mark.sqlite
@pytest.mark.parametrize("change", ["removed", "borrowed", "early", "restored", "its own"])
def test_a_payload_is_missing_only_by_an_erasure_on_record(kernel, open_kernel, pay, home, change):
    pid, other = visit(kernel, pay), visit(kernel, pay, "someone")
    ours, theirs = (kernel._read(it, lambda _, state: state.first) for it in (pid, other))
    with closing(sqlite3.connect(home / "log.db")) as db:
        [(was,)] = db.execute("SELECT payload FROM records WHERE position = ?", [ours]).fetchall()
        kernel.erase(pid, yes=True)
        order = kernel._read(pid, lambda _, state: state.erased)
        row = {
            "removed": (None, theirs),
            "borrowed": (order.to_bytes(8), theirs),
            "early": ((theirs + 1).to_bytes(8), theirs),
            "restored": (was, ours),
            "its own": (order.to_bytes(8), order),
        }[change]
        db.execute("UPDATE records SET payload = ? WHERE position = ?", row)
        db.commit()
    with pytest.raises(Tampered, match=f"record {row[1]} "):
        open_kernel().verify()
