"""`diff`, `apply`, `discard` and `gc`, after real commands."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.cli.shell import AGENTCTL, agentctl, data, environment
from tests.memory.folders import shell, state
from tests.needs import needs_bubblewrap, needs_program

pytestmark = [needs_bubblewrap, pytest.mark.slow]
POLICY = "default: permit\nrules: [{id: frozen, effect: deny, op: fs.write, target: '*.lock'}]"


@pytest.fixture(autouse=True)
def work(folder, monkeypatch):
    shell("mkdir -p work/src; cd work; echo a > a; echo b > src/b; echo build > .gitignore")
    (folder / "policy.yaml").write_text(POLICY)
    monkeypatch.chdir(folder / "work")


@pytest.fixture(params=["overlay", "copy"])
def mode(request, monkeypatch):
    """No overlay is used while the store is inside the workspace."""
    if request.param == "copy":
        monkeypatch.setenv("LIBOS_HOME", os.path.abspath(".store"))


def files():
    return {path: found for path, found in state().items() if not path.startswith(".store")}


def run(script, status=0):
    agentctl("exec", "--policy", "../policy.yaml", "--", "sh", "-ec", script, status=status)
    return data("ps", "--all")[-1]["pid"]


def test_what_is_aside_is_shown_taken_in_part_and_undone(mode):
    before = files()
    pid = run("echo new > a; touch x.lock; mkdir build; echo o > build/o", status=1)
    shown = agentctl("diff", pid).stdout
    assert "[set aside at step 1: The command wrote x.lock." in shown and "-a\n+new\n" in shown
    assert "[not permitted: never applied]\n--- /dev/null\n+++ b/x.lock" in shown
    assert "[1 changed in build, ignored by git" in shown
    assert "--permitted" in agentctl("apply", pid).stderr and files() == before
    taken = agentctl("apply", pid, "--permitted")
    assert taken.stdout == "Applied a\nLeft out x.lock\n" and "--ignored" in taken.stderr
    assert data("apply", pid, "--ignored")["applied"] == ["build/o"]
    assert data("gc")["blobs"] == 0
    assert [data("apply", pid, "--undo")["undone"] for _ in "12"] == [["build", "build/o"], ["a"]]
    assert files() == before
    assert "nothing that could be undone" in agentctl("apply", pid, "--undo", status=2).stderr


def test_steps_and_processes_are_compared_and_the_second_to_apply_conflicts(mode):
    one, other = run("echo 1 > a; printf '\\033[2J' > \"$(printf 'x\\033\\377')\""), run("rm -r *")
    assert [(row["path"][0], row["kind"]) for row in data("diff", f"{other}@1", one)] == [
        ("a", "added"),
        ("s", "added"),
        ("x", "added"),
    ]
    assert data("diff", f"{one}@0", f"{other}@0") == []
    assert "\x1b" not in agentctl("diff", one).stdout + agentctl("apply", one).stdout
    applied = files()
    assert "changed since at 'a'" in agentctl("apply", other, status=1).stderr
    agentctl("discard", other)
    assert (data("apply", other)["applied"], files()) == ([], applied)


@needs_program("git")
def test_a_new_repository_needs_no_policy(mode):
    commit = "git -c user.name=a -c user.email=a@b commit -qm first"
    done = agentctl("exec", "--apply", "--", "sh", "-ec", f"git init -q; git add .; {commit}")
    assert "of git's own files" in done.stderr
    assert shell("git fsck; git log --format=%s; git ls-files") == "first\n.gitignore\na\nsrc/b\n"


def confined(options, script):
    """A script that may use `agentctl`, under these options of bubblewrap."""
    line = ["bwrap", "--dev-bind", "/", "/", *options, "sh", "-c", script]
    env = environment(PATH=f"{Path(AGENTCTL).parent}:{os.environ['PATH']}")
    done = subprocess.run(line, env=env, capture_output=True, text=True, timeout=60)
    assert "Traceback" not in done.stderr
    return done


def small_disk(at):
    return ["--size", str(2**20), "--tmpfs", str(at)]


@pytest.mark.sqlite
def test_a_store_on_a_full_disk_starts_nothing(home):
    Path("large").write_bytes(os.urandom(2**21))
    before = files()
    done = confined(small_disk(home.parent), "agentctl exec -- true || agentctl ps --all --json")
    assert "disk is full" in done.stderr and "free space" in done.stderr
    assert (done.stdout.strip(), files()) == ("[]", before)


def test_an_apply_to_a_full_disk_changes_nothing():
    pid = run("echo new > a; head -c 2000000 /dev/zero > src/large")
    script = f"echo b > src/b; agentctl apply {pid} || (cat a; ls -A . src)"
    done = confined(small_disk(Path("src").absolute()), script)
    assert "Nothing was changed" in done.stderr and "No space left" in done.stderr
    assert done.stdout.split() == ["a", ".:", ".gitignore", "a", "src", "src:", "b"]


@pytest.mark.sqlite  # without its rights, root can't reach the test server's socket
def test_an_unreadable_file_is_named_and_harms_nothing(agent):
    Path("shut").write_text("private")
    Path("shut").chmod(0)
    image = Path("..", agent("await proc.fs.write('a', 'new'); await proc.fs.read('shut')"))
    script = f"agentctl run {image}; agentctl apply payer"
    done = confined(["--cap-drop", "ALL"], script)  # or root could read it
    assert "Permission denied: 'shut'" in done.stderr and done.stdout == "Applied a\n"
    assert Path("shut").stat().st_size == len("private")


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs/workspaces.md").read_text()
    before = files()
    done = confined([], "set -e\n" + page.split("```sh\n")[1].split("```")[0])
    assert (done.returncode, done.stdout.count("+draft\n"), files()) == (0, 2, before)
    assert "Applied notes.txt\nRestored notes.txt\nDiscarded" in done.stdout
