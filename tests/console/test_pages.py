"""The console over HTTP: who gets in, what each may see and do, and what a page costs."""

import asyncio
import html
import http.client
import json
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import unicodedata
from contextlib import closing

import pytest

import libos
from libos import limits
from libos.cli.rendering import request_text
from libos.console import tokens
from libos.console.markup import value
from tests.cli.shell import AGENTCTL, Terminal, environment, until
from tests.console import scene
from tests.test_docs import blocks, shell

pytestmark = pytest.mark.slow


class Visitor:
    def __init__(self, url):
        self.address = url.removeprefix("http://").partition("/")[0]
        self.headers = {"X-Libos-Key": ""}

    def __call__(self, path, status=200, body=None, prefix="/console", **headers):
        sent = {name: it for name, it in (self.headers | headers).items() if it is not None}
        with closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            data = None if body is None else json.dumps(body)
            connection.request("POST" if data else "GET", prefix + path, data, sent)
            self.reply = connection.getresponse()
            text = self.reply.read().decode()
        assert self.reply.status == status, text
        return text

    def enter(self, **how):
        self("/login", body=how)
        cookie, key = self.reply.headers["Set-Cookie"], self.reply.headers["X-Libos-Key"]
        self.headers = {"Cookie": cookie.partition(";")[0], "X-Libos-Key": key}
        return self

    def form(self, request):
        page = self(f"/inbox?pid={request.pid}&id={request.id}")
        return dict(re.findall(r'type="hidden" name="(\w+)" value="(\w+)"', page))

    def verified(self):
        return until(lambda: "<progress" not in (page := self("/log")) and page)


def by_link(link):
    return Visitor(link).enter(code=link.partition("code=")[2].strip())


@pytest.fixture
def operator(console):
    return by_link(console.link())


@pytest.fixture
def holder(staged, console):
    def holder(role, name="ann", **options):
        token = tokens.create(staged, name, [role], 600_000, **options)[1]
        return Visitor(console.url).enter(token=token)

    return holder


def test_a_link_works_once_and_not_for_long(console, monkeypatch):
    link = console.link()
    by_link(link)("/processes")
    Visitor(link)("/login", 401, {"code": link.partition("code=")[2]})
    monkeypatch.setattr(limits, "CONSOLE_LINK_SECONDS", -1)
    Visitor(link)("/login", 401, {"code": console.link().partition("code=")[2]})
    assert "not a token" in Visitor(link)("/login", 401, {})


def test_neither_half_of_a_login_is_enough_nor_another_site(operator, console):
    from libos.console.visits import PAGES

    cookie = operator.reply.headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "SameSite=strict" in cookie
    other = by_link(console.link()).headers["X-Libos-Key"]
    for page in PAGES:
        path, body = re.sub("{.*?}", "1", page.path), {} if page.method == "POST" else None
        operator(path, 401, body, Cookie=None)
        operator(path, 401, body, **{"X-Libos-Key": other})
        operator(path, 403, body, **{"X-Libos-Key": None})
        operator(path, 403, body, Origin="http://127.0.0.1:1")
        operator(path, 421, body, Host="rebound.example")
    operator("/", prefix="")
    assert "default-src 'none'" in operator.reply.headers["Content-Security-Policy"]
    operator("/logout", body={})
    operator("/processes", 401)


def test_roles_and_revocation(staged, console, holder):
    pid = scene.payment(staged)
    approver, auditor = holder("approver"), holder("auditor", "bob")
    form = approver.form(staged.approvals()[0]) | {"answer": "approve"}
    assert (
        "acct7" in (page := auditor(f"/inbox?pid={pid}&id={form['id']}")) and "Approve " not in page
    )
    auditor("/inbox", 403, form)
    approver(f"/processes/{pid}", 403)
    approver("/inbox", 400, form | {"by": "bob"})
    assert "still waits" in approver("/inbox", body=form)
    assert staged.approvals()[0].approvers == ["ann"]
    staged.kill("token:ann")
    assert "revoked" in approver("/inbox", 401)
    token = tokens.create(staged, "bank", ["executor"], 600_000)[1]
    Visitor(console.url)("/login", 403, {"token": token})


def test_a_tenant_sees_only_its_own(staged, holder):
    theirs = scene.payment(staged, "theirs", "South", amount=900)
    scene.payment(staged, "theirs", "South", amount=4321)
    own = scene.payment(staged, "ours", "south", amount=200)
    admin = holder("admin", tenant="south")
    form = holder("admin", "bob", all_tenants=True).form(staged.approvals()[0])
    for path in ("/processes", "/processes?name=s", "/processes?state=ready", "/search?op=tool"):
        assert own in (page := admin(path)) and theirs not in page
    assert "Nothing waits" in admin("/inbox")
    for tail in ("", "/about", "/forks", "/what-if", "/steps/1"):
        assert admin(f"/processes/{theirs}{tail}", 404) == admin(
            f"/processes/{'0' * 12}{tail}", 404
        )
    admin(f"/processes?under={theirs}", 404)
    admin("/inbox", 404, form | {"answer": "reject"})
    rule = "default: permit\nrules: [{id: r, effect: deny, op: tool, over: "
    rule += "{sum: amount, per: 1h, max: %d}}]"
    for path, scope in (("/what-if", "all"), (f"/processes/{own}/what-if", "run")):
        assert "No verdict" in admin(path, body={"policy": rule % 1000, "scope": scope})
        page = admin(path, body={"policy": rule % 100, "scope": scope})
        assert "1 verdict " in page and theirs not in page
    assert "Records" not in admin.verified()


def test_an_approval_is_of_what_was_shown(staged, operator, tmp_path):
    pid = scene.edit(staged, tmp_path)
    [request] = staged.approvals()
    form = operator.form(request) | {"answer": "approve"}
    operator("/inbox", 409, form | {"id": request.id[:8]})
    (tmp_path / "policy.yaml").write_text(
        scene.POLICY.replace('"*.yaml"', '"*.yaml", args: {do: edit}')
    )
    with scene.attach(staged, "deployer", workspace=tmp_path / "work") as proc:
        proc.sync(proc.fs.write("deploy.yaml", "service: payroll\nreplicas: 2\n"))
    assert [each.id for each in staged.approvals(pid)] == [request.id]
    assert "has changed" in operator("/inbox", 409, form)
    assert "Approved by" in operator("/inbox", body=operator.form(request) | {"answer": "approve"})
    assert "no longer waits" in operator("/inbox", 409, form)


def test_a_merge_shows_the_childs_changes(staged, operator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "async def main(proc, goal):\n    await proc.fs.write('draft.txt', 'theirs')"
    (tmp_path / "child.py").write_text(program)
    rule = "{id: merges, effect: defer, op: fs.write, unless: {args: {data: {eq: theirs}}}}"
    (tmp_path / "policy.yaml").write_text(f"default: permit\nrules: [{rule}]")
    image = "{program: 'child.py:main', grants: [{op: fs.write, target: '*'}]}"
    (tmp_path / "child.yaml").write_text(image)

    async def main(proc):
        await proc.wait(child := await proc.spawn("child.yaml"))
        with pytest.raises(libos.Deferred):
            await proc.merge(child)

    with scene.attach(staged, "lead", workspace=tmp_path / "work") as proc:
        asyncio.run(main(proc))
    [request] = staged.approvals()
    assert "+theirs" in operator(f"/inbox?pid={request.pid}&id={request.id}")


def test_what_if_reads_no_file_of_the_server(staged, operator, tmp_path, monkeypatch):
    path = f"/processes/{scene.payment(staged)}/what-if"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.yaml").write_text("hunter2: 1")
    (tmp_path / "limits.yaml").write_text("hunter2: 1")
    for name in ("private.yaml", tmp_path / "private.yaml", "missing.yaml"):
        page = operator(path, 409, {"policy": f"include: ['{name}']"})
        assert "only packs" in page and "hunter2" not in page
    assert "hunter2" not in operator(path, 409, {"policy": f"include: ['pack:{tmp_path}/private']"})
    assert "only packs" in operator("/what-if", 409, {"policy": "include: [limits.yaml]"})
    assert "No verdict" in operator(path, body={"policy": scene.POLICY, "scope": "run"})


def test_every_hidden_character_shows_here_and_at_a_terminal():
    kinds = ("Cc", "Cf", "Zl", "Zp", "Zs")
    hidden = {it for it in map(chr, range(sys.maxunicode)) if unicodedata.category(it) in kinds}
    hidden = hidden - {*" \t\n"} | {*"\u034f\u115f\u17b4\u180b\u2800\ufe0f\uffa0\udc80\U000e0100"}
    text = "".join(sorted(hidden))
    fields = ("i", "p", text, 1, "approval", "tool", text, {text: f"a\n{text}"}, [], text, 0)
    assert hidden.isdisjoint(request_text(libos.Request(*fields)))
    page = value({text: [text]})
    assert hidden.isdisjoint(html.unescape(page))
    assert all(f"U+{ord(it):04X}" in page for it in hidden)
    assert len({*map(value, ("5", 5, 5.0, b"5", "U+200B", "\u200b"))}) == 6


def test_lists_are_paged(staged, operator, monkeypatch):
    for name in ("PROCESSES", "REQUESTS", "STEPS", "CHILDREN"):
        monkeypatch.setattr(limits, f"CONSOLE_{name}", 2)
    pids = [scene.payment(staged, f"run{n}") for n in range(5)]
    forks = [staged.fork(pids[0], 0) for _ in range(3)]

    def every(path):
        more = re.search(r'href="#([^"]*)">(?:Older|More) →', page := operator(path))
        return [page, *(every(html.unescape(more[1])) if more else ())]

    for path, wanted, count in (
        ("/processes", pids, 3),
        ("/inbox", pids, 3),
        ("/search?op=tool", pids, 3),
        (f"/processes?under={pids[0]}", forks, 2),
        (f"/processes/{pids[0]}/forks", forks, 2),
    ):
        pages = every(path)
        assert len(pages) == count and all(pid in "".join(pages) for pid in wanted)
    for path in ("/processes?state=odd", "/search?since=x", "/search?op=tol"):
        operator(path, 409)
    operator(f"/processes/{pids[0]}?step=x", 400)
    for step in ("9", "0", "x", "9" * 5000):
        operator(f"/processes/{pids[0]}/steps/{step}", 404)


def test_a_search_for_words_has_further_pages(staged, operator, monkeypatch):
    monkeypatch.setattr(limits, "CONSOLE_STEPS", 2)
    with scene.attach(staged, "payer") as proc:
        for amount in (101, 102, 103):
            proc.call_sync("pay", to="acct7", amount=amount)
    first = operator("/search?text=acct7")
    older = operator(html.unescape(re.search(r'href="#([^"]+)">Older', first)[1]))
    assert "Paid 103" in first and "Paid 101" not in first
    assert "Paid 101" in older and "Paid 102" not in older


def test_a_page_of_a_long_run_folds_nothing(staged, console, operator, monkeypatch):
    monkeypatch.setattr(limits, "TIMELINE_FOLD_STEPS", 10)
    with scene.attach(staged, "long") as proc:
        for number in range(60):
            proc.call_sync("pay", to=f"acct{number + 1}.", amount=1)
    page = operator(f"/processes/{proc.pid}?step=51")
    assert "acct51." in page and "acct60." in page and "acct50." not in page
    page = operator(path := f"/processes/{proc.pid}/steps/55")
    assert "acct55." in page and f"{path}?traced=1" in page
    for asked in (f"{path}?traced=1", "/search?op=tool"):
        assert "acct55." not in operator(asked, **{"X-Libos-Refresh": "1"})
    assert proc.pid not in console.site.kernel._journal()._states
    assert "What led to it" in operator(f"{path}?traced=1")


def test_an_invented_result_cannot_pass_for_evidence(staged, operator, tmp_path):
    pid = scene.mailer(staged, tmp_path)
    fork = staged.fork(pid, 2, result="All is well.")
    for run in (fork, staged.fork(fork, 2)):
        for tail in ("", "/about", "/forks", "/what-if", "/steps/1"):
            assert "was made up" in operator(f"/processes/{run}{tail}")
        assert operator(f"/processes/{run}").count("invented result") == 1
        assert "is invented, by fork" in operator(f"/processes/{run}/about")
    assert "invented result" in operator("/search?text=well")
    assert operator("/processes").count("invented past") == 2
    assert operator(f"/processes/{pid}/forks").count(">invented<") == 2
    assert not re.search("invented|made up", operator(f"/processes/{pid}"))


def test_a_verdict_that_cannot_be_explained_is_not_denied(staged, operator, monkeypatch):
    def gone(*_):
        raise libos.errors.Erased("Its past is gone.")

    page = operator(f"/processes/{scene.erased(staged)}/steps/1")
    assert "are gone" in page and "None judged" not in page
    with scene.attach(staged, "clock") as proc:
        proc.sync(proc.now())
        proc.call_sync("read_inbox")
    assert "None judged" in operator(f"/processes/{proc.pid}/steps/1")
    monkeypatch.setattr("libos.kernel.questions.causes.explain_step", gone)
    assert "On record as permit" in operator(f"/processes/{proc.pid}/steps/2")


def test_what_is_too_large_to_show_is_not_approved(staged, operator, monkeypatch):
    monkeypatch.setattr(limits, "CONSOLE_WHOLE_CHARS", 5000)
    with scene.attach(staged, "large") as proc:
        scene.attempt(proc, proc.call("pay", to="a\u200b" * 50_000, amount=5000))
    [request] = staged.approvals()
    card = operator(f"/inbox?pid={request.pid}&id={request.id}")
    assert "too large" in card and "Approve once" not in card
    assert max(len(card), len(operator(f"/processes/{proc.pid}/steps/1"))) < 150_000
    form = operator.form(request)
    assert "too large" in operator("/inbox", 409, form | {"answer": "approve"})
    assert "Rejected" in operator("/inbox", body=form | {"answer": "reject"})


def test_a_costly_diff_is_not_worked_out(staged, operator, tmp_path, monkeypatch):
    old = "".join(f"{n}\n" for n in range(8000))
    (tmp_path / "work/long.yaml").write_text(old)
    (tmp_path / "work/long.txt").write_text(old)
    with scene.attach(staged, "edits", workspace=tmp_path / "work") as proc:
        proc.sync(proc.fs.write("long.txt", old.replace("\n7000\n", "\nsmall\n")))
        for name in ("long.txt", "long.yaml"):
            scene.attempt(proc, proc.fs.write(name, re.sub("([02468])\n", "\\1x\n", old)))
    page = operator(f"/processes/{proc.pid}")
    assert "+small" in page and page.count("too costly") == 1
    monkeypatch.delattr("difflib.unified_diff")
    [request] = staged.approvals()
    page = operator(f"/inbox?pid={request.pid}&id={request.id}")
    assert ">-7998<" in page and ">+7998x<" in page and "Approve once" in page


def test_no_shape_makes_a_value_in_a_list_large():
    for it in ([[[["x"] * 20] * 20] * 20] * 20, {"k" * 10**6: 1}, {"-" * 10**6: 1}):
        assert len(value(it, limits.CONSOLE_CHARS)) < 10_000


@pytest.mark.sqlite
def test_an_altered_log_is_reported(staged, operator, home):
    scene.payment(staged)
    assert "The log verifies" in operator.verified()
    with closing(sqlite3.connect(home / "log.db")) as db, db:
        db.execute("UPDATE records SET payload = zeroblob(40) WHERE position = 1")
    operator("/log", body={})
    assert "does not verify" in (page := operator.verified()) and "record 1" in page


@pytest.mark.parametrize("form", ["bundle", pytest.param("copy", marks=pytest.mark.sqlite)])
def test_evidence_is_served_read_only(form, staged, home, tmp_path):
    pid = scene.mailer(staged, tmp_path)
    token = tokens.create(staged, "ann", ["admin"], 600_000)[1]
    [request] = staged.approvals()
    (kept := tmp_path / "kept").mkdir()
    if form == "bundle":
        staged.export(pid, evidence := kept / "run.libos")
    staged.close()
    if form == "copy":
        evidence = shutil.copytree(home, kept / "store")

    def files():
        return {it: it.read_bytes() for it in kept.rglob("*") if it.is_file()}

    before = files()
    (scratch := tmp_path / "tmp").mkdir()
    variables = environment(LIBOS_HOME=str(tmp_path / "unused"), TMPDIR=str(scratch))
    command = [AGENTCTL, "--evidence", evidence, "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as server:
        try:
            reader = by_link(server.stdout.readline())
            assert "read-only" in reader("/processes")
            assert "+Invoice 42" in reader(f"/processes/{pid}")
            assert "step 2" in reader(f"/processes/{pid}/steps/5")
            assert pid in reader("/search?text=overdue")
            assert "2 verdicts" in reader("/what-if", body={"policy": "default: permit"})
            assert "The log verifies" in reader.verified()
            reader("/inbox", 403, {"pid": pid, "id": request.id, "shown": "", "answer": "reject"})
            reader("/login", 401, {"token": token})
            reader("/v1/requests", 404, prefix="", Authorization=f"Bearer {token}")
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0 and files() == before
    assert not (tmp_path / "unused").exists() and not [*scratch.iterdir()]


def test_a_check_that_is_stopped_as_it_ends_leaves_no_copy(staged, tmp_path):
    staged.export(scene.payment(staged), bundle := tmp_path / "run.libos")
    (scratch := tmp_path / "tmp").mkdir()
    variables = environment(LIBOS_CHECK=json.dumps({"evidence": str(bundle)}), TMPDIR=str(scratch))
    command = [sys.executable, "-m", "libos.console.checker"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as child:
        assert any(b"verified" in line for line in child.stdout)
        while child.poll() is None:
            child.terminate()
    assert child.returncode == 0 and not [*scratch.iterdir()]


def test_the_page_of_the_manual_and_serve(staged, tmp_path):
    scene.payment(staged)
    start, make = blocks("docs/console.md", "sh")[:2]
    with Terminal(AGENTCTL, *start.split()[1:]) as terminal:
        terminal.expect("Ctrl-C")
        assert "payroll" in by_link(re.search(r"http\S+", terminal.text)[0])("/processes")
        terminal.type("\x03")
        assert terminal.status() == 0
    with Terminal(AGENTCTL, "serve", "--port", "0") as terminal:
        terminal.expect("Serving the store")
        link = re.search(r"http\S+code=\S+", terminal.text)[0]
        assert "payroll" in by_link(link)("/inbox")
        assert "payroll" in Visitor(link).enter(token=shell(make, tmp_path))("/inbox")
