"""A process's files, from its commands to the user's folder, with the overlay and with a copy."""

import asyncio
import itertools
import os
import socket
from pathlib import Path

import pytest

import libos
from libos import limits
from libos.memory import swaps
from libos.sandbox.container import probe
from libos.sandbox.container.spec import Sandbox
from tests.memory.folders import GIT, killed, shell, state
from tests.needs import needs_bubblewrap, needs_program
from tests.stores import own_folder, stored

pytestmark = [needs_bubblewrap, needs_program("git"), pytest.mark.slow]
GRANTS = [{"op": ["fs.read", "fs.write"], "target": "**"}, {"op": "exec", "target": "*"}]
MARKER = "marker-7be11a"
INIT = "git init -qb main; git add .; git commit -qm first"
COMMIT = "echo 1 >> a; git add a; git commit -qm second"
CHECK = "git fsck --no-dangling; git status -s; git log -1 --format=%s"
REFRESH = "touch -d '1 hour ago' a; git status -s"
RULES = """
default: permit
rules:
  - {id: keys, effect: deny, op: fs.read, target: "**/*.key"}
  - {id: frozen, effect: deny, op: fs.write, target: ["**/*.lock", "sealed/.git/config"]}
"""
both = pytest.mark.parametrize("mode", ["overlay", "copy"])


@pytest.fixture
def mode():
    return "copy"


@pytest.fixture(autouse=True)
def work(mode, folder, home, monkeypatch):
    if mode == "overlay" and not probe.overlay_works(Sandbox(), home.parent):
        pytest.skip("bubblewrap can't mount an overlay here")
    if mode == "copy":
        monkeypatch.setattr(probe, "overlay_works", lambda *_: False)
    for name, value in GIT.items():
        monkeypatch.setenv(name, value)
    shell("mkdir -p work/src; echo a > work/a; echo b > work/src/b")
    monkeypatch.chdir(folder / "work")
    return folder / "work"


@pytest.fixture
def kernel(open_kernel):
    return open_kernel(libos.Policy.parse(RULES))


@pytest.fixture
def attach(kernel):
    def attach(name="p", workspace=".", kernel=kernel, **more):
        return kernel.attach(name, grants=GRANTS, workspace=workspace, env=[*GIT], **more)

    return attach


def run(proc, script):
    ran = proc.sync(proc.exec(f"set -e; {script}"))
    assert ran.exit_code == 0, ran.stderr
    return ran.stdout


def held(kernel, proc, script):
    """The paths for which a command's changes are set aside."""
    with pytest.raises(libos.Denied):
        run(proc, script)
    return kernel.show(proc.pid).asides[-1].held


def paths(changes):
    return [change.path for change in changes]


@both
def test_modes_links_empty_folders_and_odd_names_survive_both_ways(kernel, attach, folder):
    furnish = (
        "mkdir -p {0}/empty {0}/shut; chmod 700 {0}/shut; echo x > {0}/run; chmod 751 {0}/run; "
        "ln -s ../a {0}/link; ln -s /nowhere {0}/dangling; ln -s .. {0}/loop; "
        "for n in '-rf' 'a b' 'é' '*' \"$(printf 'x\\ny')\" \"$(printf '\\377')\"; do "
        'echo 1 > "{0}/$n"; done'
    )
    script = f"cp -a old kept; {furnish.format('new')}; rm old/link; chmod 600 a; rmdir old/empty"
    shell(f"{furnish.format('old')}; cp -a . ../model; cd ../model; {script}")
    before = state()
    with attach() as proc:
        run(proc, f"umask 022; {script}")
    assert state() == before
    kernel.apply("p")
    assert (state(), kernel.diff("p")) == (state(folder / "model"), [])
    kernel.undo("p")
    assert state() == before


@both
def test_a_denied_file_is_in_no_read_search_command_diff_or_record(kernel, attach, home):
    shell(f"echo deps > .gitignore; mkdir deps; echo {MARKER} | tee src/a.key deps/b.key .env")
    with attach() as proc:
        with pytest.raises(libos.Denied):
            proc.sync(proc.fs.read("src/a.key"))
        assert proc.sync(proc.fs.search("marker")) == []
        assert run(proc, "ln -s src/a.key link; grep -Rs marker . || rm -rf src deps") == ""
    changes = kernel.diff("p")
    assert not any(MARKER in kernel.patch(change) for change in changes)
    assert kernel.apply("p", ignored=True) == ["link", "src/b"]
    assert {Path(name).read_text() for name in ("src/a.key", "deps/b.key")} == {f"{MARKER}\n"}
    kernel.close()
    assert MARKER.encode() not in stored(home)


@both
def test_a_folder_is_made_then_renamed_and_a_file_moves_into_a_new_one(kernel, attach):
    with attach() as proc:
        run(proc, "mkdir -p made/deep; echo 1 > made/deep/f")
        run(proc, 'perl -e \'rename "made", "named" or die $!\'')
        run(proc, "mkdir new; mv a new/; mv src lib")
    assert kernel.apply("p") == ["a", "lib/b", "named/deep/f", "new/a", "src/b"]
    assert sorted(os.listdir()) == ["lib", "named", "new"]


@both
def test_a_workspace_behind_a_link_works_under_both_names(kernel, attach, folder, work):
    (link := folder / "link").symlink_to(work)
    with attach(workspace=link) as proc:
        proc.sync(proc.fs.write(link / "one", "1"))
        proc.sync(proc.fs.write(work / "two", "2"))
        assert run(proc, f"cat {link}/one {work}/two | tee three") == "12"
        assert {proc.sync(proc.fs.read(top / "three")) for top in (link, work)} == {"12"}
    with attach("q", workspace=work):
        assert paths(kernel.diff("q", "p")) == ["one", "three", "two"]
    assert kernel.apply("p") == ["one", "three", "two"] and link.is_symlink()


@both
def test_any_two_steps_or_processes_are_compared(kernel, attach, mode):
    with attach("me@example.com") as proc:
        run(proc, "echo 1 > one")
        assert (run(proc, "stat -fc %T .") == "overlayfs\n") == (mode == "overlay")
        kernel.checkpoint(proc.pid, "half")
        run(proc, "echo 2 > one; rm a")
    early = kernel.fork(proc.pid, at=1)
    assert paths(kernel.diff(f"{proc.pid}@half")) == paths(kernel.diff(early)) == ["one"]
    assert kernel.diff(early, f"{proc.pid}@1") == []
    gone, edited = kernel.diff(early, proc.pid)
    assert (gone.kind, kernel.patch(edited).splitlines()[-2:]) == ("deleted", ["-1", "+2"])
    with attach("you@example.com") as other:
        run(other, "rm a")
    assert paths(kernel.diff("you@example.com@0", "you@example.com")) == ["a"]
    with pytest.raises(libos.BadInput, match="no step or checkpoint '9'"):
        kernel.diff(f"{proc.pid}@9")


@both
def test_several_change_sets_are_taken_from_aside_and_later_work_wins(kernel, attach):
    with attach() as proc:
        assert held(kernel, proc, "echo 1 | tee a src/b one src/x.lock") == ["src/x.lock"]
        assert proc.sync(proc.exec("echo 2 > two; sleep 60", timeout=0.3)).limit == "time"
        run(proc, "echo later > a")
    assert [*map(paths, kernel.diff_aside("p").values())] == [
        ["a", "one", "src/b", "src/x.lock"],
        ["two"],
    ]
    kernel.gc()
    assert kernel.apply("p", permitted=True) == ["a", "one", "src/b", "two"]
    assert shell("cat a one src/* two") == "later\n1\n1\n2\n"
    assert kernel.verify().records


@both
def test_a_conflict_writes_nothing_and_applies_are_undone_last_first(kernel, attach):
    states = [state()]
    with attach() as proc:
        for script in ("echo 1 | tee a new", "echo 2 > a; rm -r src"):
            run(proc, script)
            shell("cp -p a ../a; echo mine > a")
            meddled = state()
            with pytest.raises(libos.Conflict) as caught:
                kernel.apply("p")
            assert (caught.value.paths, state()) == (["a"], meddled)
            shell("mv ../a a")
            kernel.apply("p")
            states.append(state())
    kernel.gc()
    for earlier in states[1::-1]:
        kernel.undo("p")
        assert state() == earlier
    assert paths(kernel.diff("p")) == ["a", "new", "src/b"]


@pytest.mark.parametrize("verb", ["apply", "undo"])
def test_a_kill_at_any_point_leaves_folder_and_log_agreed(kernel, attach, open_kernel, verb):
    before = state()
    with attach() as proc:
        run(proc, "echo 1 > a; mv src lib")
    kernel.apply("p")
    after, outcomes = state(), set()
    for fatal in itertools.count():
        if (state() == after) != (verb == "undo"):
            (kernel.apply if verb == "undo" else kernel.undo)("p")
        if not killed(lambda: getattr(libos.Kernel(), verb)("p"), fatal):
            break
        open_kernel().gc()
        outcomes.add(pending := bool(kernel.diff("p")))
        assert state() == (before if pending else after)
    assert outcomes == {False, True} and kernel.verify().records


def test_gc_keeps_what_an_unfinished_apply_needs(kernel, attach, work):
    shell("echo '*.o' > .gitignore")
    with attach() as proc:
        run(proc, "echo 1 | tee a a.o")

    def dying():
        swaps.forward = lambda *_, **__: os.kill(os.getpid(), 9)
        libos.Kernel().apply("p")

    assert killed(dying)
    away = work.rename(work.with_name("unmounted"))
    kernel.gc()
    away.rename(work)
    kernel.recover()
    assert (shell("cat a"), paths(kernel.diff("p"))) == ("1\n", ["a.o"])


@both
async def test_gc_takes_nothing_from_a_running_command(kernel, attach, home, until, monkeypatch):
    monkeypatch.setattr(limits, "GC_WAIT_SECONDS", 0.05)

    def collect():
        until(lambda: [*own_folder(home).glob("stages/*/upper/started")])
        kernel.gc()
        next(own_folder(home).glob("stages/*/upper/started")).write_text("go")

    async with attach() as proc:
        await proc.fs.write("a", "new\n")
        script = "touch started; until [ -s started ]; do sleep 0.02; done; cat a src/b > both"
        await asyncio.gather(proc.exec(script, timeout=20), asyncio.to_thread(collect))
        kernel.gc()
        assert (await proc.exec("cat both")).stdout == "new\nb\n"
    kernel.gc()
    assert [*own_folder(home).glob("layers/*/*"), *own_folder(home).glob("stages/*")] == []
    assert [paths(kernel.diff(f"p@{step}")) for step in (0, 1)] == [[], ["a"]]


@both
def test_a_socket_is_named_as_hidden_and_left_alone(kernel, attach):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("src/dev.sock")
    with attach() as proc:
        with pytest.raises(OSError, match=r"Not a regular file.*src/dev\.sock"):
            proc.sync(proc.fs.read("src/dev.sock"))
        ran = proc.sync(proc.exec("ls src; rm -r src; mkfifo pipe"))
    assert (ran.stdout, ran.hidden) == ("b\n", ["src/dev.sock"])
    assert ran.notes == ["pipe was not kept: it is a socket, FIFO or device"]
    assert kernel.apply("p") == ["src/b"] and Path("src/dev.sock").is_socket()


def test_a_folder_too_large_starts_no_process(kernel, attach, monkeypatch):
    monkeypatch.setattr(limits, "WORKSPACE_FILES", 2)
    with pytest.raises(libos.BadInput, match=r"too large.*--workspace.*\.gitignore"), attach():
        pass
    assert kernel.ps(all=True) == []


@both
@pytest.mark.parametrize("linked", [False, True])
def test_git_commits_but_its_hooks_and_config_stay_unwritable(kernel, attach, monkeypatch, linked):
    shell(f"{INIT}; git worktree add -q ../linked")
    monkeypatch.chdir("../linked" if linked else ".")
    with attach() as proc:
        run(proc, COMMIT)
        hooks = "$(git rev-parse --git-path hooks)"
        script = f"git config user.name me; echo > {hooks}/pre-commit; echo > {hooks}/a.sample"
        assert held(kernel, proc, script) == [
            ".git/config",
            ".git/hooks/a.sample",
            ".git/hooks/pre-commit",
        ]
        run(proc, "git branch config; git update-ref refs/remotes/origin/hooks/new HEAD")
    shell(REFRESH)
    kernel.apply("p", permitted=True)
    assert shell(f"{CHECK}; git config --local user.name || ls {hooks}/*commit || :") == "second\n"


@both
def test_nested_repositories_are_forked_killed_midway_and_applied(kernel, attach, home, until):
    shell(f"mkdir nested ../origin; for r in nested ../origin; do (cd $r; echo > a; {INIT}); done")
    shell(f"{INIT}; git -c protocol.file.allow=always submodule -q add ../origin sub")
    shell("git commit -qm sub")
    commits = f"(cd nested; {COMMIT}); (cd sub; {COMMIT}); git commit -qam up"
    with attach() as proc:
        run(proc, commits)
    fork, before = kernel.fork("p"), state()

    def dying():
        with attach(fork, kernel=libos.Kernel(libos.Policy.parse(RULES)), resume=True) as proc:
            run(proc, commits)
            run(proc, "rm -rf .git nested sub; touch midway; sleep 60")

    def kill(child):
        until(lambda: [*own_folder(home).glob("stages/*/upper/midway")])
        assert state() == before
        os.kill(child, 9)

    assert killed(dying, meanwhile=kill)
    assert state() == before
    kernel.gc()
    kernel.apply(fork)
    assert shell(f"for r in . nested sub; do (cd $r; {CHECK}); done") == "up\nsecond\nsecond\n"


@both
def test_new_repositories_are_made_and_cloned_under_the_default_policy(open_kernel, attach):
    with attach(kernel=(kernel := open_kernel())) as proc:
        run(proc, f"{INIT}; git branch config")
        run(proc, "git config user.name 'A B'; git remote add origin 'http://[::1]:8000/a.git'")
        run(proc, "echo '/copy*' > .git/info/exclude; git clone -q --bare . copy.git")
        run(proc, "git clone -q copy.git copy; git clone -q . gone")
        run(proc, f"rm -rf gone; cd copy; {COMMIT}")
    kernel.apply("p")
    assert shell(f"{CHECK}; cd copy; {CHECK}") == "first\nsecond\n"
    with attach("q", kernel=kernel) as proc:  # it is the user's now
        assert held(kernel, proc, "git config user.name C") == [".git/config"]


def test_what_git_could_run_is_held_in_a_new_repository_too(kernel, attach):
    bare = "mkdir -p {0}/objects {0}/refs; cp .git/HEAD {0}; git config -f {0}/config core.pager x"
    cases = {
        "git config core.fsmonitor ./x": ".git/config",
        "git config core.hooksPath src": ".git/config",
        "git config core.worktree /": ".git/config",
        "git config filter.a.clean ./x": ".git/config",
        "git config alias.st '!./x'": ".git/config",
        "git config include.path ../a": ".git/config",
        "git config 'includeIf.onbranch:main.path' ../a": ".git/config",
        "git config remote.origin.uploadpack ./x": ".git/config",
        "git remote add origin 'ext::./x'": ".git/config",
        "echo '[user] [core] pager = x' >> .git/config": ".git/config",
        "ln -sf ../a .git/config": ".git/config",
        "echo > .git/hooks/pre-commit": ".git/hooks/pre-commit",
        "echo > .git/hooks/head": ".git/hooks/head",
        "rm -r .git/hooks; ln -s ../src .git/hooks": ".git/hooks",
        "echo .. > .git/commondir": ".git/commondir",
        "echo > .git/config.worktree": ".git/config.worktree",
        "echo 'gitdir: x' > src/.git": "src/.git",
        "ln -s ../src .git/rebase-merge": ".git/rebase-merge",
        "git rebase -x false --root || :": ".git/rebase-merge/git-rebase-todo",
        "ln -s refs/heads/main src/HEAD": "src/HEAD",
        bare.format("."): "HEAD",
        bare.format("src"): "src/HEAD",
        bare.format("x.git"): "x.git/config",
        bare.format(".git/x"): ".git/x/HEAD",
        bare.format(".git/refs/remotes/x"): ".git/refs/remotes/x/config",
        "git init -q sealed": "sealed/.git/config",
    }
    with attach() as proc:
        run(proc, f"{INIT}; {COMMIT}")
        for script, path in cases.items():
            assert held(kernel, proc, script) == [path], script
        for path in (".git/config", "src/HEAD"):
            with pytest.raises(libos.Denied, match="baseline-git"):
                proc.sync(proc.fs.write(path, "ref: refs/heads/main"))


def test_a_link_that_git_would_write_through_is_not_applied(kernel, attach):
    shell(INIT)
    before = state()
    with attach() as proc:
        run(proc, "ln -sf config .git/COMMIT_EDITMSG")
    with pytest.raises(libos.BadInput, match="COMMIT_EDITMSG' is a link"):
        kernel.apply("p")
    assert state() == before


@both
def test_a_rebase_that_stops_and_a_file_named_head_are_kept(kernel, attach):
    shell(f"{INIT}; git branch side; {COMMIT}; git switch -q side")
    with attach() as proc:
        run(proc, "echo text > head; for f in a src/b; do echo 2 >> $f; git commit -qam $f; done")
        run(proc, "! git cherry-pick -x main main~")
        run(proc, "git cherry-pick --abort; ! git format-patch -1 --stdout main | git am")
        run(proc, "git am --abort; ! git rebase -q --apply main")
        run(proc, "git rebase --abort; git stash -uq; git gc -q; git stash pop")
        run(proc, "! git rebase main")
        run(proc, "git add a; GIT_EDITOR=true git rebase --continue")
    kernel.apply("p")
    assert shell(CHECK) == "?? head\nsrc/b\n"


async def test_a_childs_commands_start_in_its_working_folder(kernel, write, folder):
    write("sub/a", "")
    grants = [{"op": ["exec", "spawn", "fs.read"]}]
    async with kernel.attach("boss", grants=grants, workspace=folder) as proc:
        pid = await proc.spawn({"command": "ls"}, grants=[{"op": "fs.read"}], cwd="sub")
        assert (await proc.wait(pid))["stdout"] == "a\n"
        with pytest.raises(libos.ProcessError, match="working folder none is missing"):
            await proc.wait(await proc.spawn({"command": "ls"}, cwd="none"))


@both
def test_branches_may_track_the_users_remotes_and_no_others(kernel, attach):
    shell(f"{INIT}; echo up.git > .git/info/exclude; git clone -q --bare . up.git")
    shell("git remote add origin up.git; git fetch -q origin; git config core.hooksPath none")
    with attach() as proc:
        for script in (
            "git remote add other https://example.com/a.git",
            "git remote set-url origin https://example.com/a.git",
            "git config branch.main.remote https://example.com/a.git",
            "git config branch.main.remote other",
            "git config branch.main.mergeoptions -sx",
            "git config alias.merge x",
            "git config --unset core.hooksPath",
            "echo '[remote \"other\"]' >> .git/config",
            "sed -i 's/^.hooksPath/[branch \"x\"]\\n&/' .git/config",
        ):
            assert held(kernel, proc, script) == [".git/config"], script
        run(proc, "git checkout -qb f origin/main; git checkout -qb g origin/main")
        run(proc, "git checkout -qb h; git push -qu origin h; git branch -qd g")
    kernel.apply("p")
    assert shell("git rev-parse --abbrev-ref f@{u} h@{u}") == "origin/main\norigin/h\n"
