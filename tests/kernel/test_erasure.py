import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import libos
from libos.errors import Tampered
from libos.kernel.observed import learn_policy
from tests.needs import needs_bubblewrap
from tests.stores import table_files

pytestmark = pytest.mark.slow
MARK = "zqxvoltaire"
ALL = [{"op": op, "target": "**"} for op in ("fs.read", "fs.write", "memory.read", "memory.write")]
GRANTS = [*ALL, {"op": "tool", "target": "*"}]
DAY = 86_400
DAILY = """rules:
  - {id: daily, effect: deny, op: tool, over: {sum: amount, max: 1000, per: 24h, by: args.to}}
"""


@pytest.fixture
def holders(home):
    """The files of the store that have this text in their name or bytes."""

    def holders(text=MARK):
        files = [*{*home.rglob("*"), *table_files(home)}]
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


@pytest.fixture
def work(folder):
    (folder / "work").mkdir()
    (folder / "work/common.txt").write_text("what both runs saw")
    return folder / "work"


@needs_bubblewrap
async def test_no_file_of_the_store_has_it_wherever_it_was_put(under, clock, work, pay, holders):
    kernel = under(DAILY + "labels: {tainted: [{op: tool, target: pay}]}")
    grants = [*GRANTS, {"op": "exec", "target": "*"}]
    async with kernel.attach("bystander", grants=grants, workspace=work) as bystander:
        await bystander.memory.put("notes/theirs", "another's words")
        await bystander.fs.write("theirs.txt", "kept")
    (work / f"{MARK}.txt").write_text(MARK * 20_000)
    options = {"goal": MARK, "context": {"customer": MARK}, "workspace": work}
    async with kernel.attach(MARK, [pay], grants=grants, **options) as proc:
        for number in range(150):  # enough for pages to split, and for a window to be saved
            await proc.call("pay", to=f"{MARK}-{number}", amount=1)
            await proc.memory.put(f"notes/{MARK}-{number}", f"{MARK} said {number}")
        await proc.memory.put(MARK, {MARK: "x" * 20_000 + MARK})
        await proc.checkpoint(f"before {MARK}")
        await proc.fs.write(f"{MARK}/made.txt", MARK)
        await proc.fs.write(f"{MARK}.txt", "overwritten, so that the undo has a copy")
        await proc.exec(f"echo {MARK} > by-command-{MARK}")
    kernel.checkpoint(proc.pid, f"after {MARK}")
    assert kernel.show(proc.pid).checkpoints == [f"before {MARK}", f"after {MARK}"]
    kernel.apply(proc.pid)
    kernel.label(proc.pid, "checked", note=MARK)
    assert kernel.search(text=MARK)
    places = {part for path in holders() for part in path.parts}
    assert places >= {"layers", "undo", "stat-cache"}
    clock.now += 2 * DAY

    assert kernel.erase(context={"customer": MARK}, yes=True).shared == 150
    assert holders() == []
    with closing(sqlite3.connect(kernel._journal().store.home / "search.db")) as db:
        assert db.execute("SELECT * FROM terms").fetchall() == []
    assert [it.key for it in kernel.memory_search("words").entries] == ["notes/theirs"]
    assert [it.path for it in kernel.diff(bystander.pid)] == ["theirs.txt"]
    kernel.fork(bystander.pid)
    assert "both runs" in str(kernel._journal().store.query("SELECT data FROM blobs"))
    kernel.verify()


async def test_objects_neither_come_back_nor_lose_their_type(kernel, holders):
    async def run(name, *writes, **options):
        async with kernel.attach(name, grants=GRANTS, **options) as proc:
            for key, value in writes:
                await (proc.memory.put(key, value) if value else proc.memory.delete(key))
        return proc.pid

    first = await run("first", ("n/over", "old"), ("n/deleted", "old"))
    writes = ("n/over", MARK), ("n/deleted", None), ("n/later", MARK), (f"n/{MARK}", "own")
    pid = await run("second", *writes, schemas={"n/*": {"type": "string"}})
    await run("third", ("n/later", "new"))
    kernel.erase(pid, yes=True)
    assert [it.key for it in kernel.memory_list().entries] == ["n/later"]
    assert [it.deleted for it in kernel.memory_history("n/over").entries] == [True, False]
    assert [it.version for it in kernel.memory_history("n/later").entries] == [2]
    assert not holders()
    with pytest.raises(ValueError, match="type"):
        await run("fourth", ("n/over", 5))
    await run("fifth", ("n/over", "again"))
    assert kernel.memory_get("n/over").version == 3
    kernel.verify()
    kernel.erase(first, yes=True)
    assert not holders("n/deleted")
    kernel.verify()


async def test_an_applied_file_goes_on_labelling(under, work, pay, holders):
    kernel = under("labels: {tainted: [{op: tool, target: pay}]}")

    async def labels_after(verb, *args):
        async with kernel.attach("reader", grants=GRANTS, workspace=work) as proc:
            await getattr(proc.fs, verb)(*args)
        return kernel.show(proc.pid).labels

    async with kernel.attach("writer", [pay], grants=GRANTS, workspace=work) as proc:
        await proc.fs.write(f"docs/{MARK}.md", await proc.call("pay", to="ann", amount=1))
    kernel.apply(proc.pid)
    kernel.erase(proc.pid, yes=True)
    assert not holders()
    assert kernel.show(proc.pid).labels == ["tainted"]
    assert await labels_after("read", "common.txt") == []
    for call in (("read", f"docs/{MARK}.md"), ("list", "docs"), ("search", "paid")):
        assert await labels_after(*call) == ["tainted"]
    kernel.verify()
    kernel.release(proc.pid, "tainted", note="zqxnote")
    assert await labels_after("read", f"docs/{MARK}.md") == []
    kernel.erase(proc.pid, yes=True)
    assert not holders("zqxnote")
    kernel.verify()


def test_an_open_window_holds_it_back_and_no_count_falls(under, open_kernel, clock, pay, attempt):
    plain = open_kernel(clock=clock)
    pid = visit(plain, pay)
    with plain.attach("idle") as idle:
        pass
    assert plain.erase(pid).blocked == {}
    strict = under(DAILY)
    assert "`over` rule" in strict.erase(pid).blocked[pid]  # in use, though not on record
    clock.now += DAY - 10
    with strict.attach("payer", [pay], session=True) as proc:
        assert attempt(proc, "pay", to="ann", amount=990) == "permit"
        with pytest.raises(libos.BadInput, match="`over` rule counts until"):
            plain.erase(pid, idle.pid, yes=True)
        assert not plain.show(idle.pid).erased
        clock.now += 11
        assert plain.erase(pid, yes=True).processes == [pid]
        assert [attempt(proc, "pay", to="ann", amount=n) for n in (11, 10)] == ["deny", "permit"]


def test_a_policy_file_counts_as_it_is_now_and_a_later_sum_is_in_doubt(
    under, open_kernel, write, clock, pay, attempt
):
    kernel, plain = under(""), open_kernel(clock=clock)
    pid = visit(kernel, pay)
    with kernel.attach("session", session=True):
        pass
    write("policy.yaml", "default: permit\n" + DAILY)
    assert pid in plain.erase(pid).blocked
    write("policy.yaml", "default: permit\n")
    plain.erase(pid, yes=True)
    with (strict := under(DAILY)).attach("payer", [pay]) as proc:
        assert attempt(proc, "pay", to=MARK, amount=1000) == "deny"
        assert "erased before this rule was written" in str(strict.explain(proc.pid, 1).policy)
        clock.now += DAY
        assert [attempt(proc, "pay", to=MARK, amount=n) for n in (1000, 1)] == ["permit", "deny"]


@pytest.mark.parametrize(("over", "left"), [("by: args.to", 2), ("scope: tree", 3)])
def test_a_later_count_takes_in_the_erased(under, open_kernel, clock, pay, attempt, over, left):
    plain = open_kernel(clock=clock)
    plain.erase(visit(plain, pay), yes=True)
    rules = f"rules: [{{id: few, effect: deny, op: tool, over: {{max: 3, per: 1h, {over}}}}}]"
    for name, most in (("reads the log", left), ("reads its tallies", left * (left == 3))):
        with under(rules).attach(name, [pay], grants=GRANTS) as proc:
            assert [attempt(proc, "pay", to=MARK, amount=1) for _ in range(140)].count(
                "permit"
            ) == most


def test_a_window_that_was_asked_is_in_no_doubt(under, pay, attempt):
    kernel = under(DAILY.replace("op: tool,", "op: tool, args: {amount: {gt: 5}},"))
    kernel.erase(visit(kernel, pay), yes=True)
    kernel.close()
    more = "  - {id: other, effect: deny, op: net, over: {max: 1, per: 1h}}"
    later = under(DAILY.replace("op: tool,", "op: tool, args: {amount: {gt: 5}},") + more)
    with later.attach("payer", [pay]) as proc:
        assert attempt(proc, "pay", to=MARK, amount=1000) == "permit"


def test_a_verdict_that_rested_on_erased_calls_is_not_explained_away(under, clock, pay, attempt):
    pid = visit(kernel := under(DAILY), pay)
    with kernel.attach("payer", [pay]) as proc:
        assert attempt(proc, "pay", to=MARK, amount=1000) == "deny"
    clock.now += 2 * DAY
    kernel.erase(pid, yes=True)
    assert "That verdict stands" in str(kernel.explain(proc.pid, 1).policy)


def test_another_kernel_saves_no_erased_key_and_catches_up(under, open_kernel, clock, pay, holders):
    rules = DAILY + "  - {id: o, effect: deny, op: tool, target: x, after: {op: tool, target: pay}}"
    running, operator = under(rules), under(rules)
    with operator.attach(MARK, [pay], session=True) as proc:
        proc.call_sync("pay", to=MARK, amount=1)
    with running.attach(MARK, [pay], session=True) as proc:
        proc.call_sync("pay", to=MARK, amount=1)
    with operator.attach(MARK, [pay], session=True) as proc:
        proc.call_sync("pay", to=MARK, amount=1)
        proc.close()
    clock.now += 2 * DAY
    operator.erase(proc.pid, yes=True)
    with running.attach("busy", [pay]) as proc:
        for _ in range(140):
            proc.call_sync("pay", to="ann", amount=1)
    assert running._journal().store.query("SELECT 1 FROM tallies")
    assert not holders()


def test_forks_and_unfinished_processes_hold_it_back(kernel, pay, holders):
    pid = visit(kernel, pay)
    fork = kernel.fork(pid, at=1)
    assert "unfinished" in kernel.erase(fork).blocked[fork]
    kernel.kill(fork)
    assert kernel.erase(pid).blocked == {pid: f"is the past of the fork {fork}."}
    kernel.erase(fork, yes=True)
    assert kernel.log(fork)[0].args["to"] == MARK  # which is its source's
    kernel.verify()
    kernel.erase(pid, yes=True)
    assert not holders()
    kernel.verify()


def test_a_failed_run_goes_only_once_it_is_given_up(kernel, pay):
    with pytest.raises(ZeroDivisionError), kernel.attach("job", [pay], resume=True) as proc:
        proc.call_sync("pay", to=MARK, amount=1 // len(kernel.log(proc.pid)))
    assert "--kill-failed" in kernel.erase(proc.pid).blocked[proc.pid]
    kernel.erase(proc.pid, kill_failed=True, yes=True)
    assert kernel.show(proc.pid).state == "killed"
    with pytest.raises(libos.Erased):
        kernel.attach(proc.pid, resume=True).__enter__()


def test_an_unknown_outcome_holds_it_back(kernel, image):
    crash = "def crash() -> None:\n    os._exit(9)\n"
    pid = kernel.start(image("await proc.call('crash')", tools=crash))
    subprocess.run([sys.executable, "-m", "libos.cli", "resume", pid], capture_output=True)
    kernel.kill(pid)
    assert "waiting for a person" in kernel.erase(pid).blocked[pid]
    kernel.resolve(kernel.approvals()[0].id, "done")
    assert kernel.erase(pid, yes=True).processes == [pid]


async def test_a_child_goes_with_its_parent_and_refills_nothing(kernel, child, holders):
    child("return goal")
    grants = [{"op": "spawn", "target": "*"}]
    async with kernel.attach("boss", grants=grants, budget={"processes": 3}) as proc:
        pids = [await proc.spawn("worker.yaml", goal) for goal in (MARK, "other")]
        assert [await proc.wait(pid) for pid in pids] == [MARK, "other"]
        assert "unfinished parent" in kernel.erase(pids[0]).blocked[pids[0]]
    assert kernel.erase(pids[0], yes=True).processes == pids[:1]
    assert MARK in [step.result for step in kernel.log(proc.pid)]  # the parent's own record
    with pytest.raises(libos.BudgetExceeded):
        kernel.fork(proc.pid)
    assert kernel.what_if(proc.pid, libos.Policy.parse("default: deny"))
    assert "spawn" in learn_policy(kernel, [proc.pid])[0]
    with pytest.raises(libos.Erased):
        learn_policy(kernel, pids[:1])
    assert kernel.erase(proc.pid, yes=True).processes == [proc.pid, pids[1]]
    assert not holders()
    kernel.verify()


def test_age_takes_what_it_can_and_spares_the_set_up(open_kernel, clock, pay):
    from libos.console import tokens

    kernel = open_kernel(clock=clock)
    old, forked, pins = visit(kernel, pay), visit(kernel, pay), kernel.attach("mcp-pins:files")
    with pins, kernel.attach("session", session=True) as session:
        token = tokens.create(kernel, "app", ["auditor"], 1000)[0].id
    kernel.kill(token)
    clock.now += 60 * DAY
    kernel.kill(kernel.fork(forked))
    visit(kernel, pay)
    clock.now += 31 * DAY
    found = kernel.erase(older_than="90d", yes=True)
    assert (found.processes, [*found.blocked]) == ([old], [forked, session.pid])
    assert "pins" in kernel.erase(pins.pid).blocked[pins.pid]
    assert kernel.erase(older_than="1d", context={"customer": "other"}).processes == []
    assert len(kernel.erase(older_than="1d", context={"customer": MARK}).processes) == 3


@pytest.mark.parametrize(
    ("pids", "options", "said"),
    [
        ([], {}, "Say what"),
        (["nobody"], {}, "No process"),
        ([], {"older_than": "90"}, "like 90s"),
        ([], {"older_than": "", "yes": True}, "like 90s"),
        (["some"], {"context": {"k": "v"}}, "not both"),
    ],
)
def test_bad_input(kernel, pay, pids, options, said):
    visit(kernel, pay)
    with pytest.raises(libos.BadInput, match=said):
        kernel.erase(*pids, **options)


KILLED = """
import os, sys, libos
from libos.kernel import erasing, erasure
store = type((kernel := libos.Kernel())._existing().store)
owner, name = {"record": (erasing, "_record"), "files": (erasure, "_finish"),
               "pages": (store, "scrub")}[sys.argv[1]]
setattr(owner, name, lambda *_: os.kill(os.getpid(), 9))
kernel.erase(sys.argv[2], yes=True)
"""


@pytest.mark.parametrize("before", ["record", "files", "pages"])
def test_a_killed_erasure_is_finished_by_the_next(kernel, pay, work, holders, before):
    (work / "letter.txt").write_text(MARK)
    pid = visit(kernel, pay, workspace=work)
    assert subprocess.run([sys.executable, "-c", KILLED, before, pid]).returncode == -9
    assert bool(kernel.show(pid).erased) == (before != "record")
    assert "erasure is unfinished" in str(kernel.verify().caveats)
    kernel.erase(context={"customer": MARK}, yes=True)
    assert not holders()
    assert "erasure" not in str(kernel.verify().caveats)


def test_a_reader_of_the_old_pages_is_not_passed_over(
    kernel, open_kernel, pay, holders, monkeypatch
):
    monkeypatch.setattr("libos.limits.GC_WAIT_SECONDS", 0.1)
    pid, reader = visit(kernel, pay), open_kernel()._journal().store
    if not reader.remote:
        kernel._journal().store.query("PRAGMA busy_timeout = 100")
    with reader.transaction(write=False):
        reader.query("SELECT count(*) FROM records")
        with pytest.raises(libos.StoreError, match=r"on record, but .* still reading"):
            kernel.erase(pid, yes=True)
    assert holders()
    kernel.erase(yes=True)
    assert not holders()


def test_a_role_that_owns_no_table_says_what_is_left(postgres, open_kernel, pay):
    from libos.audit.migrations import migrate
    from libos.audit.server import Server

    server = Server(postgres.url(role := f"eraser_{os.urandom(4).hex()}"))
    with server.connect() as db:
        db.execute(f"CREATE ROLE {role} LOGIN")
        migrate(server, db, role)
        kernel = open_kernel(database=postgres.url(role, role))
        advice, left = kernel.erase(visit(kernel, pay), yes=True).notes
        db.execute(advice.partition("runs: ")[2])
    assert "replicas and backups" in left
    kernel.verify()


def test_the_page(tmp_path):
    from tests.test_docs import blocks, shell

    printed = shell("".join(blocks("docs/erasure.md", "sh")), tmp_path)
    assert "Erased: 1 process" in printed
    assert "(erased)" in printed
    assert "The log verifies" in printed
