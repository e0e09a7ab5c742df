import errno
import itertools
import os
import shutil
import subprocess
from functools import partial

import pytest

from libos import limits
from libos.errors import BadInput, Conflict
from libos.memory import swaps
from libos.memory.apply import apply, recover, undo
from libos.memory.changes import patch, without
from tests.memory.folders import killed

FILES = {".gitignore": "deps/\n*.log\n", "a": "a\n", "d/b": "b\n", "deps/c": "c\n", "f": "f\n"}


def edited(work):
    branch = work.start(FILES).write("a", b"A\n").write("new/deep/n", b"N\n")
    branch = branch.delete("d").write("d", b"D\n").delete("f").write("f/g", b"G\n")
    return branch.write("deps/c", b"C\n")


def test_diff_lists_changes_and_marks_the_ignored(work):
    branch = work.start({**FILES, "reports/old": ""}, hide={"reports"})
    for path in ("a", "x.log", "deps/c", "reports/new", "reports/x.log", "sub/.git/HEAD"):
        branch = branch.write(path, b"new")
    branch = branch.delete("d").write(".gitignore", b"a\n").write("f", b"f\n")
    assert [(c.path, c.kind, c.ignored) for c in work.diff(branch)] == [
        (".gitignore", "modified", False),
        ("a", "modified", False),
        ("d/b", "deleted", False),
        ("deps/c", "modified", True),
        ("reports/new", "added", False),
        ("reports/x.log", "added", True),
        ("sub/.git/HEAD", "added", False),
        ("x.log", "added", True),
    ]


def test_patches_are_unified_diffs_that_git_applies(work):
    branch = work.start({"a": "1\n2\x0c\n3", "b": "gone\n"})
    branch = branch.write("a", b"1\n2\x0c\nthree\n").delete("b").write("c/d", b"new")
    text = "".join(patch(work.store, change) for change in work.diff(branch))
    subprocess.run(["git", "apply"], input=text.encode(), cwd=work.folder, check=True)
    assert (work / "a").read_text() == "1\n2\x0c\nthree\n"
    assert work.apply(branch) == []


def test_a_patch_says_what_it_cannot_show(work):
    branch = work.start(FILES).write("a", b"\0").write("deps/c", b"C\n").write("x\ny", b"")
    binary, live, odd = (patch(work.store, change) for change in work.diff(branch))
    assert "[binary files differ]" in binary
    assert "not shown" in live and "+C" in live and "-c" not in live
    assert odd == "--- /dev/null\n+++ b/'x\\ny'\n"


@pytest.mark.parametrize(
    ("meddle", "paths"),
    [
        (lambda work: work.fill({"a": "mine"}), ["a"]),
        (lambda work: (work / "a").unlink(), ["a"]),
        (lambda work: work.fill({"new/deep/n": "mine"}), ["new/deep/n"]),
        (lambda work: work.fill({"new": "mine"}), ["new"]),
        (lambda work: work.fill({"d/b": "mine"}), ["d", "d/b"]),
        (lambda work: work.fill({"d/mine": ""}), ["d"]),
        (lambda work: work.fill({"f": "mine"}), ["f"]),
        (lambda work: work.fill({"deps/c": "mine"}), ["deps/c"]),
        (lambda work: shutil.rmtree(work / "deps"), ["deps/c"]),
    ],
)
def test_the_users_changes_are_conflicts_and_nothing_is_written(work, meddle, paths):
    branch = edited(work)
    meddle(work)
    before = work.state()
    with pytest.raises(Conflict) as caught:
        work.apply(branch)
    assert caught.value.paths == paths
    assert work.state() == before


def test_a_live_file_is_compared_with_its_state_at_the_first_write(work):
    branch = work.start(FILES).write("deps/c", b"1")
    work.fill({"deps/c": "mine"})
    with pytest.raises(Conflict):
        work.apply(branch.write("deps/c", b"2").delete("deps"))


def test_a_file_saved_during_staging_is_a_conflict(work, monkeypatch):
    branch = work.start(FILES).write("a", b"1")
    monkeypatch.setattr(os, "fsync", lambda handle: work.fill({"a": "mine"}))
    with pytest.raises(Conflict):
        work.apply(branch)
    assert (work / "a").read_text() == "mine"
    assert not list(work.folder.glob(".libos*"))


@pytest.mark.parametrize("call", ["rename", "link"])
def test_a_save_after_the_last_check_is_not_overwritten(work, monkeypatch, call):
    branch, real = (
        work.start(FILES).write("a", b"1").write("d/b", b"3").write("f", b"2"),
        getattr(os, call),
    )

    def saving(source, target, **folders):
        if "f" in (source, target):
            monkeypatch.setattr(os, call, real)
            work.fill({"d/b": "mine too", "f": "mine"})
        return real(source, target, **folders)

    monkeypatch.setattr(os, call, saving)
    with pytest.raises(Conflict, match="'f' was just saved"):
        work.apply(branch)
    assert [(work / name).read_text() for name in ("a", "d/b", "f")] == ["a\n", "mine too", "mine"]
    assert not list(work.folder.glob(".libos*"))


def test_the_users_other_changes_stand(work):
    branch = work.start(FILES).delete("d").delete("deps").write("a", b"1")
    work.fill({"d/mine": "", "deps/mine": "", "f": "mine"})
    (work / "a").chmod(0o700)
    assert work.apply(branch) == ["a", "d/b", "deps/c"]
    state = work.state()
    assert set(state) == {".gitignore", "a", "d", "d/mine", "deps", "deps/mine", "f"}
    assert (state["a"], state["f"][1]) == (("-rwx------", b"1"), b"mine")


def test_nothing_is_written_through_a_link(work, workspace):
    other = workspace()
    other.fill({"b": "b\n"})
    before = other.state()
    (work / "link").symlink_to(other.folder)
    branch = work.start(FILES)
    shutil.rmtree(work / "d")
    (work / "d").symlink_to(other.folder)
    for path in ("d/b", "d/new"):
        with pytest.raises(Conflict):
            work.apply(branch.write(path, b"1"))
    assert work.apply(branch.delete("d/b")) == []
    assert work.apply(branch.delete("link").write("link/b", b"1")) == ["link", "link/b"]
    assert other.state() == before


def test_ignored_changes_that_were_left_out_can_be_applied_later(work):
    branch = edited(work).write("deps/new", b"1")
    changes = work.diff(branch)
    apply(work.store, work.folder, [change for change in changes if not change.ignored], label="")
    work.base = without(work.store, branch.tree, [c for c in changes if c.ignored])
    assert (work / "deps/c").read_text() == "c\n"
    branch = branch.write("a", b"again")
    assert work.apply(branch) == ["a", "deps/c", "deps/new"]
    work.base = branch.tree
    assert work.apply(branch.write("deps/c", b"again").delete("deps/new")) == ["deps/c", "deps/new"]


def test_a_folder_that_was_left_out_is_still_to_be_made(work):
    branch = work.start(FILES).write("d/deps/x", b"")
    work.base = without(work.store, branch.tree, work.diff(branch))
    assert work.apply(branch.delete("d/deps/x")) == ["d/deps"]


@pytest.mark.parametrize(
    ("call", "good"),
    [
        ("fsync", 0),
        ("fsync", 7),
        ("fsync", 13),
        ("mkdir", 1),
        ("mkdir", 4),
        ("rename", 2),
        ("rename", 6),
        ("unlink", 1),
    ],
)
def test_a_full_disk_harms_nothing(work, monkeypatch, call, good):
    branch, real, calls = edited(work), getattr(os, call), itertools.count()
    before = work.state()

    def filling(*args, **keywords):
        if next(calls) == good:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*args, **keywords)

    monkeypatch.setattr(os, call, filling)
    with pytest.raises(BadInput, match="No space"):
        work.apply(branch)
    assert work.state() == before


def test_undo_puts_back_hidden_live_and_large_files_and_the_branch_applies_again(work, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 20)
    work.fill({"d/.env": "MARKER-7f3a", "deps/big": "x" * 30})
    (work / "deps/link").symlink_to("c")
    (work / "d/empty").mkdir(0o700)
    branch, before = edited(work).delete("deps"), work.state()
    written, time = work.apply(branch), (work / "a").stat().st_mtime_ns
    after = work.state()
    assert not any(b"MARKER" in data for (data,) in work.store.query("SELECT data FROM blobs"))
    assert set(written) <= set(work.undo())
    assert work.state() == before and (work / "a").stat().st_mtime_ns < time
    assert b"MARKER" not in work.stored()
    with pytest.raises(BadInput, match="nothing to undo"):
        work.undo()
    assert (work.apply(branch), work.state()) == (written, after)


@pytest.mark.parametrize("path", ["a", "d", "new/deep/n", "deps/c"])
def test_undo_refuses_if_the_user_has_changed_a_path_since(work, path):
    work.apply(edited(work))
    work.fill({path: "mine"})
    before = work.state()
    with pytest.raises(Conflict) as caught:
        work.undo()
    assert path in caught.value.paths and work.state() == before


def test_undo_leaves_what_the_user_has_added(work):
    work.apply(edited(work))
    work.fill({"new/mine": ""})
    work.undo()
    assert os.listdir(work / "new") == ["mine"]


def test_undo_is_for_one_folder_and_checks_its_copy(work, workspace):
    work.apply(edited(work))
    before = work.state()
    for folder, id in ((workspace().folder, work.applied.undo), (work.folder, "../undo")):
        with pytest.raises(BadInput):
            undo(work.store, folder, id)
    (work.store.home / "undo" / work.applied.undo / "content").write_text("other")
    with pytest.raises(BadInput, match="damaged"):
        work.undo()
    assert work.state() == before


def test_an_apply_that_was_not_recorded_is_reported_by_recover(work):
    with pytest.raises(ZeroDivisionError):
        apply(work.store, work.folder, work.diff(edited(work)), label="x", record=lambda _: 1 / 0)
    assert [(found.label, found.undone) for found in recover(work.store)] == [("x", False)]
    assert recover(work.store) == []


@pytest.mark.slow
@pytest.mark.parametrize("undoing", [False, True])
def test_a_kill_at_any_point_leaves_all_or_nothing(workspace, undoing):
    whole, outcomes = workspace(), []
    branch = edited(whole)
    states = [whole.state(), whole.apply(branch) and whole.state()]
    start, end = reversed(states) if undoing else states
    for fatal in itertools.count():
        work = workspace()
        step = partial(work.apply, edited(work))
        if undoing and step():
            step = work.undo
        if not killed(step, fatal):
            break
        killed(partial(recover, work.store, record=lambda _: os.kill(os.getpid(), 9)), fatal % 3)
        reports = [(found.label, found.undone) for found in recover(work.store)]
        assert work.state() in ([end] if reports else [start, end])
        assert reports in ([], [("test", undoing)])
        outcomes.append("reported" if reports else "end" if work.state() == end else "start")
    # The end goes unreported only once the killed call has itself recorded it.
    assert [key for key, _ in itertools.groupby(outcomes)][:2] == ["start", "reported"]
    assert outcomes.count("reported") > 8


def test_recovery_keeps_what_the_user_saved_after_the_kill(work):
    branch = work.start(FILES).write("a", b"A").write("f", b"F")

    def dying():
        swaps.forward = lambda *args: os.kill(os.getpid(), 9)
        work.apply(branch)

    assert killed(dying, None)
    work.fill({"f": "mine"})
    assert len(recover(work.store)) == 1
    assert [(work / name).read_text() for name in "af"] == ["A", "mine"]
    assert not list(work.folder.glob(".libos*"))
