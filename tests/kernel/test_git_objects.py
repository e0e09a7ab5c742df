"""A hidden file that git tracks can't be read out of the repository's objects."""

import pytest

import libos
from libos.sandbox.container import probe
from libos.sandbox.container.spec import Sandbox
from tests.memory.folders import GIT, shell
from tests.needs import needs_bubblewrap, needs_program
from tests.stores import stored

pytestmark = [needs_bubblewrap, needs_program("git"), pytest.mark.slow]
GRANTS = [{"op": ["fs.read", "fs.write"], "target": "**"}, {"op": "exec", "target": "*"}]
RULE, MARKER = "baseline-git-objects", "marker-c0ffee"
POLICY = "default: permit\nrules: [{id: own, effect: deny, op: fs.read, target: 'lib/sealed/**'}]"
INIT = "git init -qb main; git add .; git commit -qm first"
SECRET = f"echo {MARKER} > .env.test"
ADD = "git -c protocol.file.allow=always submodule -q add"
ORIGIN = f"mkdir ../origin; (cd ../origin; echo {MARKER} > {{}}; {INIT}); {INIT}"
both = pytest.mark.parametrize("mode", ["overlay", "copy"])


@pytest.fixture
def mode():
    return "copy"


@pytest.fixture
def attach(mode, open_kernel, folder, home, monkeypatch):
    if mode == "overlay" and not probe.overlay_works(Sandbox(), home.parent):
        pytest.skip("bubblewrap can't mount an overlay here")
    if mode == "copy":
        monkeypatch.setattr(probe, "overlay_works", lambda *_: False)
    for name, value in GIT.items():
        monkeypatch.setenv(name, value)
    shell("mkdir work; echo a > work/a")
    monkeypatch.chdir(folder / "work")

    def attach(workspace=".", more="", grants=GRANTS):
        attach.kernel = kernel = open_kernel(libos.Policy.parse(f"{POLICY}\n{more}"))
        return kernel.attach("p", grants=grants, workspace=workspace, env=[*GIT])

    return attach


def loose():
    id = shell("git rev-parse HEAD:.env.test").strip()
    return f".git/objects/{id[:2]}/{id[2:]}"


def refused(proc, call):
    with pytest.raises(libos.Denied, match=rf"tracks a hidden file.*disable: \[{RULE}\]") as caught:
        proc.sync(call)
    assert caught.value.rules == [RULE]


@both
def test_rewriting_the_index_unlocks_nothing(attach, home):
    shell(f"{SECRET}; {INIT}; GIT_INDEX_FILE=empty git read-tree --empty")
    with attach() as proc:
        for script in ("true", "cp empty .git/index", "rm .git/index", "mkdir -p .git/objects/x"):
            assert proc.sync(proc.exec(script)).exit_code == 0
            ran = proc.sync(proc.exec(f"git show HEAD:.env.test; cat {loose()}"))
            assert (ran.stdout, ran.hidden) == ("", [".env.test", ".git/objects"])
            assert "tracks .env.test" in ran.notes[0] and RULE in ran.notes[0]
            refused(proc, proc.fs.read_bytes(loose()))
    assert MARKER.encode() not in stored(home)
    attach.kernel.apply("p")
    assert shell("git show HEAD:.env.test") == f"{MARKER}\n"


def test_no_file_call_reaches_the_objects(attach):
    shell(f"{SECRET}; {INIT}")
    shell(f"ln -s {loose()} link; mkdir -p .git/lfs/objects; cp .env.test .git/lfs/objects/large")
    with attach() as proc:
        refused(proc, proc.fs.read_bytes("link"))
        refused(proc, proc.fs.read(".git/lfs/objects/large"))
        refused(proc, proc.fs.list(".git/objects"))
        refused(proc, proc.fs.edit(loose(), "x", "y"))
        refused(proc, proc.fs.move(".git/objects", "out"))
        assert proc.sync(proc.fs.search(MARKER, ".git")) == []
        assert {"HEAD", "objects/"} & {*proc.sync(proc.fs.list(".git"))} == {"HEAD"}


@both
def test_the_operator_can_accept_the_exposure(attach):
    shell(f"{SECRET}; {INIT}")
    with attach(more=f"disable: [{RULE}]") as proc:
        ran = proc.sync(proc.exec("git status -s; git show HEAD:.env.test"))
        assert (ran.stdout, ran.hidden, ran.notes) == (f"{MARKER}\n", [".env.test"], [])
        assert proc.sync(proc.fs.read_bytes(loose()))


LAYOUTS = {
    "deleted": (f"{SECRET}; {INIT}; rm .env.test", ".git"),
    "split": (f"{SECRET}; {INIT}; git update-index --split-index", ".git"),
    "sparse": (
        f"mkdir d; (cd d; {SECRET}); {INIT}; git sparse-checkout set --sparse-index x",
        ".git",
    ),
    "damaged": (f"{SECRET}; {INIT}; echo > .git/index", ".git"),
    "linked": (f"{SECRET}; {INIT}; git worktree add -q ../linked; git rm -q .env.test", ".git"),
    "other-checkout": (f"{INIT}; git worktree add -q ../linked; {SECRET}; git add .", ".git"),
    "ignored": (f"echo in > .gitignore; {INIT}; mkdir in; cd in; {SECRET}; {INIT}", "in/.git"),
    "nested": (f"{INIT}; mkdir -p lib/sealed; cd lib; echo > sealed/x; {INIT}", "lib/.git"),
    "submodule": (f"{ORIGIN.format('.env')}; {ADD} ../origin sub", ".git/modules/sub"),
    "hidden-submodule": (
        f"{ORIGIN.format('x')}; {ADD} --name other ../origin lib/sealed",
        ".git/modules/other",
    ),
}


@pytest.mark.parametrize("mode", ["overlay"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_repository_that_tracks_it_loses_its_objects(attach, layout):
    script, git = LAYOUTS[layout]
    shell(script)
    with attach("../linked" if "../linked" in script else ".") as proc:
        ran = proc.sync(proc.exec(f"git show HEAD:a; git --git-dir={git} count-objects"))
        assert [path for path in ran.hidden if path.endswith("objects")] == [f"{git}/objects"]
        assert (ran.stdout, ran.exit_code) == ("" if git == ".git" else "a\n", 128)
        refused(proc, proc.fs.list(f"{git}/objects"))


@both
def test_a_repository_that_tracks_no_hidden_file_keeps_its_objects(attach):
    shell(f"{INIT}; {SECRET}; git update-index --split-index")
    with attach() as proc:
        ran = proc.sync(proc.exec("echo b > b; git add b; git commit -qm b; git show @:a @:b"))
        assert (ran.stdout, ran.hidden, ran.notes) == ("a\nb\n", [".env.test"], [])
        assert "pack/" in proc.sync(proc.fs.list(".git/objects"))


@both
def test_a_child_does_not_read_what_its_parent_committed(attach):
    narrow = [{**GRANTS[0], "except": "mine"}, GRANTS[1]]
    look = "git show HEAD:mine; rm -f .git/index; git show HEAD:mine; echo end"
    with attach(grants=[*GRANTS, {"op": "spawn", "target": "*"}]) as proc:
        assert proc.sync(proc.exec(f"echo {MARKER} > mine; {INIT}")).exit_code == 0
        child = proc.sync(proc.spawn({"name": "c", "command": look, "grants": narrow}))
        assert proc.sync(proc.wait(child))["stdout"] == "end\n"
