import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from libos import limits
from libos.audit.store import Place
from libos.errors import Conflict, SandboxError
from libos.memory import checkout
from libos.memory.changes import touched
from tests.needs import needs_program

FILES = {".gitignore": "deps\n*.o\n", "a": "a", "d/b": "b", "deps/c": "c", "deps/sub/e": "e"}
MANY = {f"many/{number}": "" for number in range(100)}
FIND = "find . -mindepth 1 -printf '%P\\n' | LC_ALL=C sort"
MARKER = "MARKER-7f3a"
only_overlay = pytest.mark.parametrize("overlay", ["overlay"], indirect=True)


def changes(work, branch):
    return {path: do for path, do, _ in touched(work.store, work.folder, work.base, branch.tree)}


@pytest.fixture
def written(monkeypatch):
    """The paths of the stored files that are checked out."""
    names, write = [], checkout.create
    monkeypatch.setattr(checkout, "create", lambda *args: (names.append(args[1]), write(*args)))
    return names


def test_a_command_changes_the_branch_and_not_the_folder(box):
    start, before = box.start(FILES), box.state()
    branch = box.run(start, "echo 1 >> a; rm -r d deps/sub; echo 2 > deps/new; mkdir e; ln -s a l")
    assert changes(box, branch) == {
        **dict.fromkeys(["a", "deps/new", "e", "l"], "write"),
        **dict.fromkeys(["d/b", "deps/sub/e"], "delete"),
    }
    assert box.show(branch, "cat l deps/*; ls") == "a1\nc2\na\ndeps\ne\nl\n"
    assert box.state() == before
    assert os.listdir(box.store.home / "stages") == []


def test_what_is_only_touched_or_put_back_is_no_change(box):
    (box / "l.o").symlink_to("a")
    script = "touch a d deps/c; cp -a deps x; rm -r deps l.o; mv x deps; ln -s a l.o; : >t; rm t"
    box.show(box.start(FILES), script)


def test_a_command_sees_the_branch_and_the_live_paths_as_they_are_now(box):
    branch = box.start(FILES)
    box.show(branch, "true")
    box.shell("echo no > a; rm d/b; echo no > new; echo no > d/new; printf now > deps/sub/e")
    assert box.show(branch, "cat a d/* deps/sub/*; ls") == "abnowa\nd\ndeps\n"


def test_hidden_files_are_absent_wherever_and_whenever_they_are_made(box):
    secrets = [".env", "d/.env", "deps/sub/.env", "keys/k"]
    branch = box.start(FILES | dict.fromkeys(secrets, MARKER), hide={"keys"})
    time.sleep(0.06)  # so that the folders' listings are remembered
    listing = box.show(branch, FIND)
    assert listing.split() == [
        ".gitignore",
        "a",
        "d",
        "d/b",
        "deps",
        "deps/c",
        "deps/sub",
        "deps/sub/e",
    ]
    assert box.last.hid == [*secrets[:3], "keys"]
    box.fill(dict.fromkeys(["new.env", "d/new.env", "deps/new.env", "deps/sub/new.env"], MARKER))
    assert box.show(branch, FIND) == listing
    box.show(branch, "for f in .env new.env deps/new.env keys/k; do cat $f && exit 1; done; true")
    assert MARKER.encode() not in box.stored()


def test_what_is_hidden_after_the_snapshot_is_absent_and_stays_in_the_branch(box):
    branch = box.start(FILES | {"d/c": "c"})
    box.show(branch, "true")
    box.hide = {"a", "d/b", "deps/sub"}
    branch = box.run(branch, "ls . d deps; echo > d/new")
    assert box.out.split() == [".:", "d", "deps", "d:", "c", "deps:", "c"]
    assert box.last.hid == ["a", "d/b", "deps/sub"]
    assert changes(box, branch) == {"d/new": "write"}


@pytest.mark.parametrize("then", ["", "mkdir d deps", "mkdir -p d/inner; echo > d/inner/x"])
def test_deleting_a_folder_spares_what_is_hidden_in_it(box, then):
    secrets = ["d/.env", "d/revoked", "d/inner/revoked", "deps/sub/.env"]
    branch = box.start(FILES | dict.fromkeys(secrets, MARKER))
    box.hide = {"d/revoked", "d/inner"}
    branch = box.run(branch, f"rm -r d deps; {then}")
    assert changes(box, branch).keys().isdisjoint(secrets)
    box.apply(branch)
    assert [(box / path).read_text() for path in secrets] == [MARKER] * 4
    assert not (box / "d/b").exists() and not (box / "deps/c").exists()


def test_a_file_cannot_take_the_place_of_a_folder_with_hidden_files(box):
    branch = box.run(box.start({"d/.env": MARKER, "d/b": ""}), "rm -r d; echo > d")
    with pytest.raises(Conflict):
        box.apply(branch)
    assert (box / "d/.env").read_text() == MARKER


def test_a_store_inside_the_workspace_is_absent(box):
    box.store = Place(box / "deps/store").open()
    branch = box.run(box.start(FILES), "ls deps; rm -r deps")
    assert (box.out, box.last.hid) == ("c\nsub\n", ["deps/store"])
    assert box.apply(branch) == ["deps/c", "deps/sub/e"]
    box.store.close()


def test_a_workspace_behind_a_link_is_mounted_at_its_real_path(box):
    real, box.folder = box.folder, box.folder.with_name("linked")
    box.folder.symlink_to(real)
    assert box.show(box.start(FILES), "pwd; cat a deps/c") == f"{real}\nac"


def test_odd_results_have_a_clear_outcome(box, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 20)
    os.mkfifo(box / "pipe.o")
    branch = box.run(
        box.start(FILES | {"big": "x" * 30}),
        "touch big; seq 99 > a; mkfifo fifo; echo 1 > s; chmod 4755 s; ln -s /etc out;"
        "mkdir shut; echo 2 > shut/f; ln shut/f hard; chmod 0 shut/f shut;"
        f"mkdir -p {'deep/' * 1100}; chmod 0 .",
    )
    assert sorted(box.last.skipped) == ["a", "/".join(["deep"] * 129), "fifo"]
    assert box.last.hid == ["pipe.o"]
    assert os.listdir(box.store.home / "stages") == []
    assert [branch.read(path) for path in ("a", "hard", "shut/f")] == [b"a", b"2\n", b"2\n"]
    assert branch.kind("out") == "link" and "big" not in changes(box, branch)
    assert box.show(branch, "stat -c %a s hard shut; wc -c < big").split() == [
        "755",
        "0",
        "0",
        "30",
    ]


def test_times_are_those_of_the_folder_and_stay_from_command_to_command(box):
    times = "find . -mindepth 1 -printf '%P %T@\\n' | sort"
    branch = box.start(FILES)
    assert box.show(branch, times) == box.shell(times)
    branch = box.run(branch, f"echo > d/new; mkdir e; echo > deps/sub/new; touch a; {times}")
    assert box.out == box.show(branch, times) == box.show(branch, times)


@needs_program("make")
def test_make_rebuilds_exactly_what_has_changed(box):
    box.fill(FILES | {"Makefile": "a.o b.o: %.o: %\n\t@cp $< $@; echo $@\n", "b": "b"})
    box.shell("make -rs a.o b.o; touch -d '2 hours ago' a b.o; touch -d '1 hour ago' a.o b")
    branch = box.run(box.start().write("b", b"new"), "make -rs a.o b.o")
    assert (box.out, box.show(branch, "make -rs a.o b.o")) == ("b.o\n", "")
    for text in (b"other", b"a"):
        branch = box.run(branch.write("a", text), "make -rs a.o b.o")
        assert (box.out, branch.read("a.o")) == ("a.o\n", text)


def test_a_folder_made_by_one_command_can_be_renamed_by_the_next(box):
    branch = box.run(box.start(FILES), "mkdir -p d/x/y; echo 1 > d/x/y/f")
    with box.stage(branch) as stage:
        box.inside(stage, "perl -e 'rename(q(d/x), q(z)) or die'; mkdir n; mv a n")
        branch = replace(branch, tree=stage.collect())
    assert changes(box, branch) == {"a": "delete", "n/a": "write", "z/y/f": "write"}


def test_a_live_file_that_the_user_changes_during_a_command_is_never_overwritten(box):
    branch = box.start(FILES)
    with box.stage(branch) as stage:
        time.sleep(0.02)
        box.shell("echo mine > deps/c; echo mine > deps/new; rm -r deps/sub")
        box.inside(stage, "echo theirs > deps/c")
        branch = replace(branch, tree=stage.collect())
    assert changes(box, branch) == {"deps/c": "write"}
    with pytest.raises(Conflict):
        box.apply(branch)


def test_forks_run_side_by_side(box):
    start = box.start(FILES | MANY)

    def fork(number):
        branch = start
        for _ in range(3):
            with box.stage(branch) as stage:
                box.inside(stage, f"printf {number} | tee -a a deps/c")
                branch = replace(branch, tree=stage.collect())
        return branch.read("a") + branch.read("deps/c")

    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(fork, "01234567")] == [f"a{n * 3}c{n * 3}".encode() for n in "01234567"]


@only_overlay
@pytest.mark.slow
def test_layers_are_shared_and_stay_few(box, written):
    branch = box.start(FILES | MANY)
    with box.stage(branch) as stage:
        assert len(written) == 103
    for number in range(200):
        written.clear()
        branch = branch.write(f"{number % 10}", b"%d" % number)
        with box.stage(branch) as stage:
            assert len(stage.mounts[0].lowers) <= 6 and len(written) <= 10
    assert len([*box.store.home.glob("layers/*/*")]) <= 2 * limits.KEPT_LAYERS
    assert box.show(branch, "cat 0 9 a") == "190199a"
    written.clear()
    assert box.show(box.start({"a": "edited"}), "cat a; ls") == "editeda\nd\ndeps\nmany\n"
    assert written == ["a"]


@only_overlay
def test_a_layer_in_use_is_not_evicted(box, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_LAYERS", 1)
    start = box.start(FILES | MANY)
    box.show(start, "true")
    with box.stage(start.write("a", b"held")) as held:
        for number in range(4):
            box.show(start.delete("many").write("a", b"%d" % number), "true")
        assert box.inside(held, "cat a d/b; ls many | wc -l") == "heldb100\n"


def test_a_live_path_that_one_branch_covers_still_shows_in_another(box):
    start = box.start(FILES | MANY)
    box.show(start, "true")
    for covering in (start.delete("deps"), start.write("deps/c", b"1"), start.delete("deps/sub")):
        box.show(covering, "true")
        assert box.show(start.write("a", covering.tree.encode()), "cat deps/c deps/sub/e") == "ce"


DYING = """
import os, sys
from pathlib import Path
from libos.audit.store import Place
from libos.memory.stage import Stage

home, folder, tree, overlay = sys.argv[1:]
store = Place(Path(home), os.environ.get("LIBOS_DATABASE_URL", "")).open()
with Stage(store, Path(folder), tree, lambda *_: False, "", overlay == "True"):
    os.kill(os.getpid(), 9)
"""


def test_a_killed_stage_leaves_the_folder_alone_and_is_removed_by_the_next(box):
    branch, before = box.start(FILES), box.state()
    arguments = [box.store.root, box.folder, branch.tree, str(box.overlay)]
    assert subprocess.run([sys.executable, "-c", DYING, *arguments]).returncode == -9
    assert len(os.listdir(box.store.home / "stages")) == 1
    box.show(branch, "true")
    assert (os.listdir(box.store.home / "stages"), box.state()) == ([], before)


def test_a_full_disk_gives_a_clear_error_and_no_half_made_layer(box, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    branch = box.start(FILES)
    with monkeypatch.context() as patched, pytest.raises(SandboxError, match="No space"):
        patched.setattr(os, "write", full)
        box.show(branch, "true")
    assert os.listdir(box.store.home / "stages") == []
    assert box.show(branch, "cat a d/b") == "ab"
