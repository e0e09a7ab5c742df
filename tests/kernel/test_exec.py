"""A command is a transaction."""

import asyncio
import os
import subprocess
import sys

import pytest

import libos
from tests import loopback
from tests.needs import needs_bubblewrap, needs_program
from tests.stores import stored, tables

pytestmark = needs_bubblewrap
names, serve = loopback.names, loopback.serve
FILES = {"op": ["fs.read", "fs.write"], "target": "**"}
ANY = [FILES, {"op": "exec", "target": "*"}]
GRANTS = "grants: [{op: [fs.read, fs.write]}, {op: exec, target: '*'}]\n"
MARKER = "marker-51c0de"
POLICY = """
default: permit
rules:
  - {id: no-keys, effect: deny, op: fs.read, target: "**/*.key"}
  - {id: private, effect: defer, op: fs.read, target: "private/**"}
  - {id: frozen, effect: deny, op: fs.write, target: "**/*.lock"}
  - {id: ci, effect: defer, op: fs.write, target: "ci/**"}
  - {id: force, effect: deny, op: exec, target: git push -f}
"""


@pytest.fixture
def strict(open_kernel):
    return open_kernel(libos.Policy.parse(POLICY))


@pytest.fixture
def attach(strict, write, folder):
    write("docs/a.md", "a\n")

    def attach(grants=ANY, **more):
        return strict.attach("a", grants=grants, workspace=folder, on_defer="raise", **more)

    return attach


def paths(changes):
    return [change.path for change in changes]


async def test_commands_and_file_calls_share_one_branch_at_the_folders_own_path(
    attach, strict, folder
):
    async with attach() as proc:
        await proc.fs.write("in.txt", "one\n")
        ran = await proc.exec("pwd; cat - in.txt > out.txt; echo e >&2; exit 3", stdin="zero\n")
        assert (ran.exit_code, ran.stdout, ran.stderr) == (3, f"{folder}\n", "e\n")
        assert await proc.fs.read("out.txt") == "zero\none\n"
        assert (await proc.exec(["printf", "%s", "$HOME; *"])).stdout == "$HOME; *"
    assert os.listdir(folder) == ["docs"]
    assert paths(strict.diff(proc.pid)) == ["in.txt", "out.txt"]
    assert paths(strict.diff("a@1", "a@2")) == ["out.txt"]
    assert [change.kind for change in strict.diff("a", "a@0")] == ["deleted", "deleted"]
    assert strict.log(proc.pid)[1].result["peak"]["ms"] >= 0
    assert strict.verify().records


async def test_each_command_of_a_line_is_judged_and_the_verdict_names_the_one(attach, strict):
    async with attach([FILES, {"op": "exec", "target": ["ls", "wc", "make check"]}]) as proc:
        assert (await proc.exec("ls docs | wc -l")).stdout.strip() == "1"
        with pytest.raises(libos.Denied, match="touch"):
            await proc.exec("ls docs | wc -l > count && touch x")
        for line in ("make check", "sh -c 'make check'", "LANG=C make check"):
            assert (await proc.exec(line)).exit_code
        with pytest.raises(libos.Denied):
            await proc.exec("PATH=./bin make check")
    assert strict.diff(proc.pid) == []
    assert strict.log(proc.pid)[1].target == "ls docs | wc -l > count && touch x"


async def test_a_rule_against_an_option_leaves_a_name_alone(attach):
    async with attach() as proc:
        await proc.exec("git push origin menu-footer")
        with pytest.raises(libos.Denied) as caught:
            await proc.exec(["git", "push", "origin", "-f"])
    assert caught.value.rules == ["force"]


async def test_what_is_not_plainly_readable_is_absent(attach, strict, write, home):
    for name in ("docs/prod.key", ".env", "private/diary", "node_modules/x/dev.key"):
        write(name, MARKER)
    write(".gitignore", "node_modules")
    async with attach() as proc:
        ran = await proc.exec(f"grep -r {MARKER[:6]} . {home}; rm -rf docs")
        assert ran.stdout == ""
        assert {"docs/prod.key", ".env", "private"} <= set(ran.hidden)
    strict.apply(proc.pid)
    assert os.listdir("docs") == ["prod.key"]
    assert not any(MARKER in strict.patch(change) for change in strict.diff("a@0", "a"))


async def test_a_revoked_grant_hides_files_from_the_next_command(attach, strict):
    async with attach() as proc:
        assert (await proc.exec("ls")).stdout == "docs\n"
        strict.revoke("a", "g1")
        assert (await proc.exec("ls -A")).stdout == ""


async def test_one_denied_path_sets_all_aside_and_the_rest_can_be_taken(attach, strict, folder):
    async with attach() as proc:
        with pytest.raises(libos.Denied, match=r"wrote a\.lock") as caught:
            await proc.exec("echo done; echo work > work.txt; touch a.lock; mkdir ci; touch ci/x")
        assert (caught.value.rules, caught.value.result.stdout) == (["frozen"], "done\n")
        assert await proc.fs.list() == ["docs/"]
    (aside,) = strict.show("a").asides
    assert aside.held == ["a.lock", "ci/x"]
    assert paths(strict.diff_aside("a")[1]) == ["a.lock", "ci/x", "work.txt"]
    assert strict.apply("a") == []
    strict.gc()
    assert strict.apply("a", permitted=True) == ["work.txt"]
    assert (sorted(os.listdir(folder)), strict.show("a").asides) == (["docs", "work.txt"], [])
    assert strict.undo("a") == ["work.txt"]
    assert (os.listdir(folder), paths(strict.diff("a"))) == (["docs"], ["work.txt"])
    with pytest.raises(libos.BadInput, match="nothing that could be undone"):
        strict.undo("a")


@pytest.mark.parametrize("answer", ["approve", "reject"])
def test_deferred_changes_wait_without_running_the_command_again(strict, image, answer):
    body = "return (await proc.exec('mkdir ci; date +%N | tee ci/stamp other')).stdout"
    report = strict.run(image(body, GRANTS))
    (request,) = report.requests
    assert (request.op, request.rules, request.args["paths"]) == ("fs.write", ["ci"], ["ci/stamp"])
    printed = strict.log(report.pid)[0].result["stdout_bytes"].decode()
    getattr(strict, answer)(request.id)
    report = strict.resume(report.pid)
    if answer == "approve":
        assert (report.result, report.asides) == (printed, [])
        assert paths(strict.diff(report.pid)) == ["ci/stamp", "other"]
    else:
        assert (report.state, len(report.asides), report.changed) == ("failed", 1, False)
    assert strict.replay(report.pid).steps == 2


@pytest.mark.slow
async def test_a_command_that_times_out_or_is_cancelled_is_kept_aside(attach, strict):
    async with attach() as proc:
        ran = await proc.exec("touch first; sleep 60", timeout=0.3)
        assert (ran.limit, "time limit of 0.3 s" in ran.error) == ("time", True)
        with pytest.raises(TimeoutError):
            async with proc.timeout(1):
                await proc.exec("touch second; sleep 60")
    assert strict.diff("a") == []
    assert [*map(paths, strict.diff_aside("a").values())] == [["first"], ["second"]]
    strict.discard("a")
    assert strict.diff_aside("a") == {}


async def test_limits_can_be_raised_within_the_budget(attach, strict):
    async with attach(limits={"output": "1KiB"}, budget={"exec.output": "4KiB"}) as proc:
        line = "head -c 2000 /dev/zero"
        assert (await proc.exec(line)).limit == "output"
        assert (await proc.exec(line, output="4KiB")).limit is None
        for asked in ({"output": "5KiB"}, {"timeout": "none"}, {"memory": "1TiB"}):
            with pytest.raises(libos.BudgetExceeded, match="--budget exec"):
                await proc.exec(line, **asked)
        strict.grant("a", budget={"exec.time": "none"})
        assert (await proc.exec("true", timeout="none")).exit_code == 0
        for command, asked in [("", {}), ([], {}), (None, {}), ("a\0", {}), ("ls", {"disk": "x"})]:
            with pytest.raises(libos.InvalidCall):
                await proc.exec(command, **asked)


@pytest.mark.slow
async def test_commands_that_overlap_merge_unless_they_change_one_path(attach, strict):
    async with attach() as proc:
        await asyncio.gather(*(proc.exec(f"sleep 0.2; touch {name}") for name in "xyz"))
        assert await proc.fs.list() == ["docs/", "x", "y", "z"]
        lines = [proc.exec(f"sleep 0.2; echo {n} > x") for n in (1, 2)]
        ends = await asyncio.gather(*lines, return_exceptions=True)
    (refused,) = [end for end in ends if isinstance(end, libos.Denied)]
    assert "Another call changed x" in str(refused)


async def test_only_what_is_named_is_passed_in(attach, tmp_path_factory, monkeypatch, home):
    shared = tmp_path_factory.mktemp("data")
    (shared / "set.csv").write_text("1,2")
    monkeypatch.setenv("WANTED", MARKER)
    monkeypatch.setenv("UNWANTED", "leak")
    async with attach(env=["WANTED"], expose=[shared]) as proc:
        ran = await proc.exec(f"echo ${{#WANTED}}$UNWANTED; cat {shared}/*; touch {shared}/x")
    assert (ran.stdout, ran.exit_code) == (f"{len(MARKER)}\n1,2", 1)
    assert MARKER.encode() not in tables(home)
    for bad, message in [({"env": ["UNSET"]}, "not set"), ({"expose": ["/no"]}, "not exist")]:
        with pytest.raises(libos.BadInput, match=message):
            attach(**bad)


async def test_a_secret_reaches_no_record_whatever_brings_it_back(attach, write, home, strict):
    token = write("token.txt", MARKER)

    def careless():
        return {"config": [f"token={MARKER}"]}

    secrets = {"TOKEN": {"file": str(token), "hosts": ["api.example.com"]}}
    async with attach([*ANY, {"op": "tool"}], secrets=secrets, tools=[careless]) as proc:
        placeholder = proc.secrets["TOKEN"]
        assert (await proc.exec("echo $TOKEN; cat token.txt")).stdout == f"{placeholder}\n"
        assert await proc.call("careless") == {"config": [f"token={placeholder}"]}
        with pytest.raises(libos.Denied, match="brokered secret"):
            await proc.fs.read("token.txt")
    assert MARKER.encode() not in stored(home)


async def test_a_process_without_a_workspace_runs_in_an_empty_folder(kernel):
    async with kernel.attach("a", grants=ANY) as proc:
        assert (await proc.exec("touch x; ls x")).stdout == "x\n"
        assert (await proc.exec("test ! -e x")).exit_code == 0


@pytest.mark.slow
async def test_with_no_sandbox_nothing_runs_and_resuming_tries_again(
    kernel, image, folder, monkeypatch
):
    path = image(f"return (await proc.exec('touch {folder}/ran')).exit_code", GRANTS)
    program = f"import libos; print(libos.Kernel().run({str(path)!r}).error)"
    bare = os.environ | {"PATH": str(folder)}
    said = subprocess.run([sys.executable, "-c", program], env=bare, capture_output=True, text=True)
    assert "install" in said.stdout.lower() and "bubblewrap" in said.stdout
    assert not (folder / "ran").exists()
    assert (await kernel.resume_async("agent")).result == 0


@pytest.mark.slow
def test_eight_forks_edit_and_test_at_once_and_one_is_applied(kernel, image, write, monkeypatch):
    write("answer", "0")
    body = """
    await proc.exec("mkdir made; echo base > made/file")
    guess = await proc.ask("Which?")
    return (await proc.exec(f"mv made kept; echo {guess} > answer; grep -q 5 answer")).exit_code
    """
    source = kernel.run(image(body, GRANTS.replace("exec,", "[exec, ask],"))).pid
    forks = [kernel.fork(source, at=1) for _ in range(8)]
    for guess, pid in enumerate(forks):
        kernel.answer(kernel.resume(pid).requests[0].id, str(guess))

    async def all_at_once():
        return await asyncio.gather(*map(kernel.resume_async, forks))

    assert [report.result for report in asyncio.run(all_at_once())] == [1, 1, 1, 1, 1, 0, 1, 1]
    assert paths(kernel.diff(forks[0], forks[5])) == ["answer"]
    assert kernel.apply(forks[5]) == ["answer", "kept/file"]
    with pytest.raises(libos.Conflict):
        kernel.apply(forks[6])
    monkeypatch.setattr("libos.sandbox.container.command.Command.run", lambda _: 1 / 0)
    assert [kernel.replay(pid).result for pid in forks] == [1, 1, 1, 1, 1, 0, 1, 1]


@pytest.mark.slow
@needs_program("curl")
@pytest.mark.parametrize(("method", "state"), [("GET", "ready"), ("POST", "waiting")])
def test_a_killed_command_runs_again_unless_it_had_an_external_effect(
    kernel, image, folder, until, serve, method, state
):
    server = serve()
    line = f"touch litter; curl -s -X {method} {server.url}/ && sleep ${{NAP:?}}"
    grants = GRANTS.replace("]\n", f", {{op: net, target: '{server.url}'}}]\nenv: [NAP]\n")
    path = image(f"return (await proc.exec({line!r})).exit_code", grants)
    before = sorted(os.listdir(folder))
    program = f"import libos; libos.Kernel().run({str(path)!r})"
    child = subprocess.Popen([sys.executable, "-c", program], env=os.environ | {"NAP": "60"})
    until(lambda: server.seen)
    until(lambda: [step.outcome for step in kernel.log("agent")] == ["running", "ok"])
    assert sorted(os.listdir(folder)) == before
    child.kill()
    child.wait()
    assert (sorted(os.listdir(folder)), kernel.show("agent").state) == (before, state)
    for request in kernel.approvals():
        assert (request.kind, request.op) == ("unknown", "exec")
        kernel.resolve(request.id, "retry")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NAP", "0")
        assert kernel.resume("agent").result == 0
    assert len(server.seen) == 1
    assert paths(kernel.diff("agent")) == ["litter"]


def test_a_command_image_is_granted_its_command_and_gets_the_goal(kernel, write):
    write("list.yaml", "command: [echo, goal]")
    write("text.yaml", "command: echo $LIBOS_GOAL; exit 4")
    assert kernel.run("list.yaml", "$(x)").result["stdout"] == "goal $(x)\n"
    report = kernel.run("text.yaml", "hi")
    assert (report.state, report.error) == ("failed", "The command exited with status 4.")
    assert kernel.log(report.pid)[0].result["stdout_bytes"] == b"hi\n"


def test_a_python_that_was_built_without_memfds_and_pidfds_runs_commands(attach, monkeypatch):
    for name in ("os.memfd_create", "os.pidfd_open", "signal.pidfd_send_signal"):
        monkeypatch.delattr(name, raising=False)
    with attach() as proc:
        assert proc.sync(proc.exec("cat docs/a.md")).stdout == "a\n"
        assert proc.sync(proc.exec("sleep 60", timeout=0.1)).limit == "time"
