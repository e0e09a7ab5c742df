"""A bundle holds one run, whole, and nothing else. Evidence is read and never acted on."""

import asyncio
import base64
import builtins
import gc
import io
import json
import os
import shutil
import sqlite3
from contextlib import closing
from functools import cache

import pytest

import libos
from libos import limits
from libos.audit import bundle, merkle
from libos.console import tokens
from libos.kernel import export, refolding
from libos.kernel.custody import rotate
from libos.kernel.hindsight import explain_step
from tests.audit import incident
from tests.audit.incident import pay, shown, shown_of
from tests.needs import needs_bubblewrap

pytestmark = pytest.mark.slow


def exported(case, pid, **options):
    case.kernel.export(pid, file := case.home.parent / "run.bundle", **options)
    return file


def revealed(file):
    """All its bytes, with those that are in base64 decoded."""
    lines = [json.loads(line) for line in file.read_bytes().splitlines()[1:-1]]
    hidden = [it[name] for it in lines for name in ("payload", "blob") if name in it]
    return file.read_bytes() + b"".join(map(base64.b64decode, hidden))


def files_in(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.glob("log.db*")}


def test_a_bundle_verifies_with_the_first_key_and_shows_what_the_store_does(case):
    with libos.Kernel(evidence=case.bundle) as evidence:
        verified = evidence.verify(case.key, case.head)
        assert case.boss in verified.holds
        assert [it.pid for it in evidence.ps(all=True)] == [case.boss, case.clerk]
        stricter = libos.Policy.parse(incident.STRICTER.replace("max: 6", "max: 1"))
        for pid in (case.boss, case.clerk):
            assert shown_of(evidence, pid)[1:] == shown_of(case.kernel, pid)[1:]
            assert evidence.show(pid).result == case.kernel.show(pid).result
        assert "+paid acct7" in shown_of(evidence, case.clerk)[2][0]
        assert {it.rules[0] for it in evidence.what_if(case.clerk, stricter)} == {
            "cap",
            "no-writes",
        }
        assert evidence.memory_get("notes/paid").value == "supplier acct7"
        assert (evidence.key(), evidence.head()) == (case.kernel.key(), case.head)
        assert evidence.prove(case.clerk, 5) == case.kernel.prove(case.clerk, 5)


def test_a_bundle_has_nothing_of_other_runs_nor_the_files_that_it_left_alone(case):
    text = revealed(case.bundle)
    named = (case.boss, case.clerk, case.kernel.find("stranger"))  # whose object it read
    others = [it.pid for it in case.kernel.ps(all=True) if it.pid not in named]
    for secret in (*others, "stranger", "another-customer", "acct9", "never-read-content"):
        assert secret.encode() not in text
    for needed in ("before-the-child", "opening\n", "effect: deny", "agent.py:clerk"):
        assert needed.encode() in text


def test_of_an_ancestor_it_has_the_terms_and_not_the_calls(case):
    text = revealed(file := exported(case, case.clerk))
    assert b"close the month" in text
    assert b"-the-child" not in text
    with libos.Kernel(evidence=file) as evidence:
        assert case.boss in evidence.verify(case.key).left_out[0]
        assert evidence.show(case.boss).grants[0].spec == {"op": "tool", "target": "pay"}
        assert evidence.log(case.boss)[0].erased
        assert shown_of(evidence, case.clerk)[1:] == shown_of(case.kernel, case.clerk)[1:]
        assert evidence.explain(case.clerk, 6).labels
        with pytest.raises(libos.Erased, match="exported without"):
            evidence.replay(case.boss, image=case.folder / "boss.yaml")


def test_of_a_forks_source_it_has_the_past_up_to_the_cut(case):
    text = revealed(file := exported(case, case.fork))
    assert b"supplier acct7" in text
    assert b"paid acct7" not in text
    with libos.Kernel(evidence=file) as evidence:
        assert evidence.log(case.fork) == case.kernel.log(case.fork) != []


def test_without_payloads_it_has_the_verdicts_and_no_text(case):
    text = revealed(file := exported(case, case.boss, payloads=False))
    for secret in ("acct7", "close the month", "ledger.txt", "agent.py", str(case.folder)):
        assert secret.encode() not in text
    with libos.Kernel(evidence=file) as evidence:
        assert "without payloads" in evidence.verify(case.key).left_out[0]
        steps = evidence.log(case.clerk)
        assert [it.verdict for it in steps] == [it.verdict for it in case.kernel.log(case.clerk)]
        assert all(it.erased for it in steps)
        assert [it.step.step for it in evidence.search(verdict="deny").hits] == [5]
        assert evidence.show(case.boss).state == "done"
        for pid in (case.clerk, None):  # rather than say that nothing would change
            with pytest.raises(libos.Erased, match="exported without"):
                evidence.what_if(pid, libos.Policy.parse(incident.STRICTER))
        with pytest.raises(libos.Erased, match="exported without"):
            evidence.diff(case.clerk)


def test_an_erased_run_exports_with_the_record_of_its_erasure(case):
    with libos.Kernel(evidence=exported(case, "(erased)")) as evidence:
        assert evidence.verify(case.key).left_out == []
        assert evidence.show(evidence.ps(all=True)[0].pid).erased


def test_a_run_that_waits_exports_with_its_request(case):
    with libos.Kernel(evidence=exported(case, "waiter")) as evidence:
        assert evidence.approvals() == case.kernel.approvals() != []
        assert [it.step for it in evidence.follow("waiter")] == [1]


def test_exports_leave_the_indexes_right_wherever_they_fall(home, tmp_path):
    """It is the store of the test's configuration, so also PostgreSQL."""
    with libos.Kernel() as kernel, kernel.attach("payer", [pay]) as proc:
        for amount in range(45):
            proc.call_sync("pay", to="x", amount=amount)
            kernel.export("payer", tmp_path / "run")
            kernel.verify()
        assert len(libos.Kernel(evidence=tmp_path / "run").log("payer")) == 45


def test_an_altered_index_cannot_shorten_an_export(case):
    case.kernel.close()
    with closing(sqlite3.connect(case.home / "log.db")) as db, db:
        db.execute("UPDATE processes SET parent = NULL WHERE pid = ?", [case.clerk])
    with libos.Kernel(evidence=exported(case, case.boss)) as evidence:
        assert len(evidence.log(case.clerk)) == 6


@pytest.mark.parametrize("lie", ["a child", "the end"])
def test_a_false_statement_stays_in_the_log_and_fails_it(case, monkeypatch, lie):
    honest = export.Selection.shares

    def shares(self):
        told = honest(self)
        if lie == "a child":
            del told[case.clerk]
        else:
            told[case.clerk]["last"] = self._positions[case.clerk][-3]
        return told

    monkeypatch.setattr(export.Selection, "shares", shares)
    exported(case, case.boss)
    with pytest.raises(libos.Tampered, match=r"export in record \d+ misstates its run"):
        case.kernel.verify()


def test_a_kept_head_is_compared_or_the_proof_is_asked_for(case):
    evidence = libos.Kernel(evidence=case.bundle)
    assert "does not cover" in evidence.verify(case.key, case.early).caveats[-1]
    with case.kernel.attach("later", [pay]):
        later = case.kernel.head()
    with pytest.raises(libos.BadInput, match="--proof"):
        evidence.verify(case.key, later)
    evidence.verify(case.key, later, case.kernel.prove(since=case.head, head=later))
    with pytest.raises(libos.Tampered, match="does not show"):
        evidence.verify(case.key, later, case.kernel.prove(since=case.early, head=later))


def test_a_second_history_is_exposed_by_a_kept_head(case, tmp_path):
    twin = libos.Kernel(home=shutil.copytree(case.home, tmp_path / "twin"), database="")
    for kernel in (twin, case.kernel):
        with kernel, kernel.attach("late", [pay]):
            pass
    with pytest.raises(libos.Tampered, match="differ from that head"):
        libos.Kernel(evidence=exported(case, "late")).verify(case.key, twin.head())


def test_another_key_is_refused_and_no_key_is_called_out(case):
    evidence = libos.Kernel(evidence=case.bundle)
    assert any("anyone could have made" in it for it in evidence.verify().caveats)
    with pytest.raises(libos.Tampered, match="does not verify with"):
        evidence.verify(rotate(case.kernel._journal()))


# A copy of a store


def test_a_copy_shows_the_same_without_its_key_and_is_not_changed(case, tmp_path):
    with case.kernel.attach("in-the-wal", [pay]):
        pass
    case.kernel.head()
    copy = tmp_path / "copy"
    assert os.spawnlp(os.P_WAIT, "cp", "cp", "-r", case.home, copy) == 0
    (copy / "key").unlink()
    before, names = files_in(copy), sorted(copy.rglob("*"))
    with libos.Kernel(evidence=copy) as evidence:
        assert shown(evidence) == shown(case.kernel)
        assert evidence.verify(case.key, case.head).records == case.kernel.verify().records
        assert evidence.prove(since=case.early) == case.kernel.prove(since=case.early)
    assert (files_in(copy), sorted(copy.rglob("*"))) == (before, names)


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE records RENAME TO real; CREATE VIEW records AS SELECT * FROM real",
        "ALTER TABLE blobs ADD COLUMN more AS (zeroblob(9))",
    ],
)
def test_a_copys_own_schema_is_not_trusted(case, change):
    with closing(sqlite3.connect(case.home / "log.db")) as db:
        db.executescript(change)
    with pytest.raises(libos.Tampered, match="not one that libos made"):
        libos.Kernel(evidence=case.home).ps()


def test_a_copy_is_not_followed_through_a_link_or_into_a_pipe(case, tmp_path):
    for name, make in (("link", lambda it: it.symlink_to(case.home / "log.db")), ("p", os.mkfifo)):
        (tmp_path / name).mkdir()
        make(tmp_path / name / "log.db")
        with pytest.raises(libos.BadInput, match="not a plain file"):
            libos.Kernel(evidence=tmp_path / name).ps()


def test_records_cut_from_the_end_fail_against_a_kept_head_and_else_are_a_stated_doubt(case):
    with case.kernel.attach("cut", [pay]):
        pass
    kept = case.kernel.head()
    case.kernel.close()
    size = int(case.head.split()[1])
    assert int(kept.split()[1]) == size + 3
    with closing(sqlite3.connect(case.home / "log.db")) as db:
        with db:
            db.execute("UPDATE head SET note = ?", [case.head.encode()])
        evidence = libos.Kernel(evidence=case.home)
        assert "cut" not in [it.name for it in evidence.ps(all=True)]  # unsigned, so not shown
        with pytest.raises(libos.Tampered, match=f"from {size} on .3. have no signature"):
            evidence.verify(case.key)
        with db:
            db.execute("DELETE FROM records WHERE position >= ?", [size])
            db.execute("DELETE FROM processes WHERE name = 'cut'")
    for kernel in (evidence, libos.Kernel(home=case.home, database="")):
        assert any("truncation" in it for it in kernel.verify(case.key).caveats)
        with pytest.raises(libos.Tampered, match=f"has {size} records, but the given head"):
            kernel.verify(case.key, kept)


def test_verifying_with_little_memory_gives_the_same(case, monkeypatch):
    monkeypatch.setattr(refolding, "HELD_RECORDS", 4)
    seen = []
    case.kernel.verify(progress=lambda *done: seen.append(done))
    assert seen[-1][0] == seen[-1][1] > 0
    assert shown(libos.Kernel(evidence=case.home)) == shown(case.kernel)


# Either


@pytest.fixture(params=["bundle", "home"])
def evidence(case, request):
    with libos.Kernel(evidence=getattr(case, request.param)) as kernel:
        yield kernel


def test_every_write_is_refused(case, evidence, tmp_path):
    pid = case.clerk
    for write in (
        *(lambda do=do: getattr(evidence, do)(pid) for do in ("kill", "pause", "fork", "resume")),
        *(lambda do=do: getattr(evidence, do)(pid) for do in ("apply", "undo", "discard")),
        lambda: evidence.resume_detached(case.boss),
        lambda: evidence.label(pid, "seen"),
        lambda: evidence.export(pid, tmp_path / "again"),
        lambda: evidence.erase(case.boss, yes=True),
        lambda: evidence.attach("new").__enter__(),
        evidence.gc,
    ):
        with pytest.raises(libos.BadInput, match="is evidence"):
            write()
    assert (case.folder / "work/ledger.txt").read_text() == "opening\n"


def test_no_path_that_it_names_is_touched_and_only_ones_own_copy_runs(
    case, evidence, tmp_path, monkeypatch
):
    incident.write_project(own := tmp_path / "own")
    touched = []

    def watched(real):
        return lambda path=".", *more, **named: touched.append(path) or real(path, *more, **named)

    for name in ("open", "stat", "lstat", "scandir", "listdir", "readlink"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    for module in (builtins, io):
        monkeypatch.setattr(module, "open", watched(io.open))
    shown(evidence)
    evidence.explain(case.clerk, 6), evidence.blame("ledger.txt"), evidence.search("acct7")
    evidence.compare(case.boss, case.clerk), explain_step(evidence, case.clerk, 5)
    with pytest.raises(libos.BadInput, match="--image"):
        evidence.replay(case.clerk)
    for name in ("boss", "clerk"):
        replayed = evidence.replay(getattr(case, name), image=own / f"{name}.yaml")
        assert replayed.result == "paid 5 to acct7"
    named = {str(it) for it in touched if str(case.folder) in str(it)}
    assert not named
    assert (own / "imported").exists()
    assert not (case.folder / "imported").exists()


def test_a_strangers_token_lets_nobody_in_and_serving_runs_nothing(case):
    _, token = tokens.create(case.kernel, "visitor", ["admin"], 10**6)
    due = case.kernel.start(case.folder / "clerk.yaml", workspace=case.folder / "work", detach=True)
    case.kernel.head()
    evidence = libos.Kernel(evidence=case.home)
    assert tokens.holder_of(case.kernel._journal(), token)
    assert not tokens.holder_of(evidence._journal(), token)
    with pytest.raises(libos.BadInput, match="is evidence"):
        asyncio.run(asyncio.wait_for(evidence.serve_async(), 5))
    assert evidence.log(due) == []


# Bad files


def test_a_cut_oversized_or_foreign_file_is_refused_and_leaves_nothing(case, tmp_path, monkeypatch):
    whole, file = case.bundle.read_bytes(), tmp_path / "bad"
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    monkeypatch.setattr(limits, "BUNDLE_LINE_BYTES", 100_000)
    scratch.mkdir()

    def refused(why):
        with pytest.raises(libos.LibosError, match=why):
            libos.Kernel(evidence=file).ps()

    refused("No such file")
    for data, why in (
        (b"", "is not from"),
        (whole[:-1], "cut short"),
        (whole[: len(whole) // 2], "cut short"),
        (whole.replace(b"\n", b"\r\n"), "line ends"),
        (whole + bundle.LAST, "should be the last"),
        (bundle.FIRST + bundle.LAST, "line 2 should hold"),
        (bundle.FIRST + b"[" * 50_000 + b"\n" + bundle.LAST, "line 2 makes no sense"),
        (bundle.FIRST + b" " * 100_000 + b"\n" + bundle.LAST, "line 2 is too long"),
        (whole.replace(b'{"blob":', b'{"path":"../x","blob":'), "should hold the next blob"),
    ):
        file.write_bytes(data)
        refused(why)
    os.truncate(file, limits.BUNDLE_BYTES + 1)
    refused("is over")
    file.unlink()
    gc.collect()
    assert not [*scratch.iterdir()]


@pytest.mark.parametrize(
    "leaf",
    [
        {"kind": "fork", "source": "0" * 12, "cut": 99, "restrictions": []},
        {"kind": "start", "parent": "0" * 12},
        {"kind": "start"},
        {"kind": "outcome", "step": 7},
    ],
)
def test_nonsense_that_is_signed_is_refused_too(case, leaf):
    journal = case.kernel._journal()
    leaf |= {"pid": "0" * 12, "seq": 0, "time": 0}
    journal.write(lambda _: journal.log.append(leaf, b"\xff", None))
    case.kernel.head()
    with pytest.raises(libos.Tampered, match=r"makes? no sense"):
        libos.Kernel(evidence=case.home).ps()


def test_a_bundle_of_a_vast_log_is_read_without_walking_its_gaps(case, tmp_path):
    """Its export is the last of 2**50 + 1 records, and the rest of them are one made-up hash."""
    lines = [json.loads(line) for line in case.bundle.read_bytes().splitlines()[1:-1]]
    *own, last = (line for line in lines if "record" in line)
    leaves, size = {it["record"]: it["leaf"].encode() for it in own}, 2**50 + 1
    leaves[size - 1], last["record"] = last["leaf"].encode(), size - 1

    @cache
    def root(start, end):
        if not any(start <= at < end for at in leaves):
            return bytes(32)
        if end - start == 1:
            return merkle.leaf_hash(leaves[start])
        middle = merkle._split(start, end)
        return merkle.node_hash(root(start, middle), root(middle, end))

    lines[0]["head"] = case.kernel._journal().log.key.signer.sign_head(size, root(0, size))
    for line in (*own, last):
        line["proof"] = b"".join(merkle.prove_inclusion(line["record"], size, root))
    body = b"".join(bundle.line(**line) for line in lines)
    (tmp_path / "vast").write_bytes(bundle.FIRST + body + bundle.LAST)
    vast, real = libos.Kernel(evidence=tmp_path / "vast"), libos.Kernel(evidence=case.bundle)
    assert shown(vast) == shown(real)
    assert vast.touched(case.clerk, 1) == real.touched(case.clerk, 1)
    assert vast.search("acct7").hits == real.search("acct7").hits != []


def test_a_fork_that_is_cut_between_its_sources_records_verifies(case, tmp_path):
    kernel = case.kernel

    def elsewhere():
        with kernel.attach("stranger"):
            return "real-result"

    with kernel.attach("source", [elsewhere]) as proc:
        with kernel.attach("stranger"):
            pass
        proc.call_sync("elsewhere")
    for otherwise in ({"at": 0}, {"at": 1, "result": "made up"}):
        kernel.export(fork := kernel.fork(proc.pid, **otherwise), tmp_path / "fork")
        assert b"real-result" not in revealed(tmp_path / "fork")
        with libos.Kernel(evidence=tmp_path / "fork") as evidence:
            assert evidence.verify().holds
            assert evidence.log(fork) == kernel.log(fork)


@needs_bubblewrap
def test_without_payloads_what_waits_or_was_set_aside_still_shows(tmp_path, request):
    rules = (
        "{id: ask, effect: defer, op: tool, remember: [to]}, "
        "{id: keep, effect: deny, op: fs.write, target: x.lock}"
    )
    kernel = libos.Kernel(libos.Policy.parse(f"default: permit\nrules: [{rules}]"))
    request.addfinalizer(kernel.close)
    (tmp_path / "work").mkdir()
    grants = [{"op": ["tool", "exec", "fs.read", "fs.write"], "target": "**"}]
    how = {"grants": grants, "workspace": tmp_path / "work", "on_defer": "raise", "session": True}
    with kernel.attach("payer", [pay], **how) as proc:
        with pytest.raises(libos.Denied):
            proc.sync(proc.exec("touch x.lock"))
        for to in ("ann", "bob"):
            with pytest.raises(libos.Deferred) as waiting:
                proc.call_sync("pay", to=to, amount=1)
            if to == "ann":
                kernel.approve(waiting.value.id, remember=True)
                proc.call_sync("pay", to=to, amount=1)
    assert kernel.show(proc.pid).remembered
    kernel.export(proc.pid, tmp_path / "bare", payloads=False)
    with libos.Kernel(evidence=tmp_path / "bare") as evidence:
        report, [asked] = evidence.show(proc.pid), evidence.approvals()
    assert (asked.id, asked.target, asked.rules) == (waiting.value.id, "(erased)", ["ask"])
    assert ([it.step for it in report.asides], report.requests) == ([1], [asked])
