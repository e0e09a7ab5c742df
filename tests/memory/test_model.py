"""A branch behaves as a real folder does, and applying it makes the folder equal to that one."""

import os
import shutil
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from libos.memory import layers, trees
from libos.memory.apply import apply, undo
from libos.memory.changes import touched, without
from libos.memory.rebase import rebase

NAMES = ["a", "a.txt", "b", "build", "secret", "link", "odd \udcff"]
PATHS = st.lists(st.sampled_from(NAMES), min_size=1, max_size=3).map("/".join)
STEPS = st.one_of(
    st.tuples(st.just("write"), PATHS, st.sampled_from([b"", b"1", b"old"])),
    st.tuples(st.just("delete"), st.integers(0, 99)),
    st.tuples(st.just("move"), st.integers(0, 99), PATHS),
    st.tuples(st.just("rewrite"), st.integers(0, 99)),
    st.tuples(st.sampled_from(["apply", "apply all"])),
)
QUICK = settings(
    derandomize=True,
    phases=[Phase.explicit, Phase.generate],  # shrinking would take minutes
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
FILES = ["a/a", "a/b/a", "a/build/a", "a.txt", "build/a", "build/b/b", "secret/a", "b/secret"]


def furnish(work):
    work.fill({".gitignore": "build\n", **dict.fromkeys(FILES, "old")})
    (work / "a/a").chmod(0o755)
    (work / "a/b").chmod(0o700)
    (work / "b/b").mkdir()
    (work / "build/build").mkdir()
    (work / "link").symlink_to("a")
    (work / "build/link").symlink_to("../a.txt")


def on_disk(folder, op, path, argument=None):
    target = folder / (argument if op == "move" else path)
    if op == "delete":
        return shutil.rmtree(target) if is_folder(target) else target.unlink()
    if any(os.path.lexists(above) and not is_folder(above) for above in target.parents):
        raise NotADirectoryError
    if op == "move" and os.path.lexists(target):
        raise FileExistsError
    if op == "move" and argument.startswith(f"{path}/"):
        raise OSError
    target.parent.mkdir(parents=True, exist_ok=True)
    return (folder / path).rename(target) if op == "move" else target.write_bytes(argument)


def is_folder(path):
    return path.is_dir() and not path.is_symlink()


def attempt(function, *args):
    try:
        return function(*args), None
    except OSError as error:
        return None, type(error)


@pytest.mark.slow
@settings(QUICK, max_examples=40)
@given(steps=st.lists(STEPS, min_size=3, max_size=14), leaf=st.sampled_from([2, 64]))
def test_a_branch_matches_a_real_folder(workspace, monkeypatch, steps, leaf):
    monkeypatch.setattr(trees, "LEAF_ENTRIES", leaf)
    work, model = workspace(), workspace()
    furnish(work)
    furnish(model)
    branch = work.start(hide={"secret", "b/secret"})
    for op, *args in [*steps, ("apply all",)]:
        existing = sorted(set(model.state()) - {".gitignore"}) or ["a"]
        if op.startswith("apply"):
            changes = work.diff(branch)
            left = [change for change in changes if change.ignored and op == "apply"]
            if left and blocked(changes, left):
                continue
            chosen = [change for change in changes if change not in left]
            before = work.state()
            undo(work.store, work.folder, apply(work.store, work.folder, chosen, label="").undo)
            assert work.state() == before
            apply(work.store, work.folder, chosen, label="")
            assert apply(work.store, work.folder, chosen, label="").paths == []
            work.base = without(work.store, branch.tree, left)
            assert left or work.state() == model.state()
            assert left or work.diff(branch) == []
            continue
        if op != "write":
            args[0] = existing[args[0] % len(existing)]
        if op == "rewrite":
            op, args = "write", [args[0], b"new"]
        if (model / args[0]).is_symlink() and op == "write":
            continue
        before = work.state()
        extra = [lambda path, is_folder: False] if op == "move" else []
        changed, error = attempt(getattr(branch, op), *args, *extra)
        if os.path.lexists(model / args[0]) or op == "write":
            assert error == attempt(on_disk, model.folder, op, *args)[1]
        branch = changed or branch
        assert work.state() == before
        state = model.state()
        files = sorted(path for path in state if not state[path][0].startswith("d"))
        assert list(branch.walk(".", live=True)) == files
        for path, (mode, data) in state.items():
            assert branch.kind(path) == {"d": "folder", "l": "link", "-": "file"}[mode[0]]
            assert mode[0] != "-" or branch.read(path) == data


def blocked(changes, left):
    """Whether a file is to replace a folder whose ignored contents stay, which is a conflict."""
    files = [c.path for c in changes if c.new and not c.is_folder and c not in left]
    return any(change.path.startswith(f"{path}/") for change in left for path in files)


SHELL = [
    "echo new > {1}",
    "echo more >> {0}",
    "rm -rf {0}",
    "rm -rf {0}; mkdir {0}",
    "rm -rf {0}; echo file > {0}",
    "mkdir -p {1}",
    "mkdir -p {0}/x; echo deep > {0}/x/y",
    "mv -T {0} {1}",
    "case {1} in {0}/*) ;; *) cp -aT {0} {1}; esac",  # into itself, it depends on the order
    "ln -sT a.txt {1}",
    "chmod 750 {0}",
    "touch {0}",
]
COMMANDS = st.lists(
    st.tuples(st.sampled_from(SHELL), st.integers(0, 99), PATHS), min_size=1, max_size=4
)
LISTING = r"(find . -mindepth 1 -printf '%P %y %m %l\n'; grep -ra '' . || :) | LC_ALL=C sort"


def script_for(model, command):
    existing = sorted(set(model.state()) - {".gitignore"}) or ["a"]
    lines = [
        line.format(f"'{existing[n % len(existing)]}'", f"'{path}'") for line, n, path in command
    ]
    return "".join(f"({line}) 2>/dev/null || true\n" for line in lines)


@pytest.mark.slow
@settings(QUICK, max_examples=16)
@given(commands=st.lists(COMMANDS, min_size=2, max_size=5), ratio=st.sampled_from([1, 4]))
def test_commands_in_a_stage_match_a_real_folder(workspace, overlay, monkeypatch, commands, ratio):
    monkeypatch.setattr(layers, "RATIO", ratio)
    work, model = workspace(), workspace()
    work.overlay = overlay
    furnish(work)
    furnish(model)
    branch, before = work.start(), work.state()
    rebased = branch.write("other", b"")
    for command in commands:
        script = script_for(model, command)
        earlier, expected = branch, model.shell(f"{LISTING}\n{script}")
        branch = work.run(branch, f"{LISTING}\n{script}")
        assert work.out == expected
        rebased = replace(branch, tree=rebase(work.store, earlier.tree, branch.tree, rebased.tree))
        forth = touched(work.store, work.folder, earlier.tree, branch.tree)
        back = touched(work.store, work.folder, branch.tree, earlier.tree)
        assert {path for path, *_ in forth} == {path for path, *_ in back}
    assert work.show(branch, LISTING) == model.shell(LISTING)
    assert work.state() == before
    for applied in (branch, rebased.delete("other")):
        work.apply(applied)
        assert work.state() == model.state()
        work.undo()
        assert work.state() == before
