import os
import socket
import subprocess
import time
from hashlib import sha256

import pytest

from libos import limits
from libos.audit.store import Place
from libos.errors import BadInput
from libos.memory import disk, snapshot, statcache
from libos.memory.branch import Branch
from libos.memory.changes import patch
from libos.memory.search import search


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are read. The clock is ahead, so every file has settled."""
    names, content_at, now = [], disk.content_at, time.time_ns

    def spy(handle, name, kind):
        names.append(name)
        return content_at(handle, name, kind)

    monkeypatch.setattr(disk, "content_at", spy)
    monkeypatch.setattr(time, "time_ns", lambda: now() + 10**10)
    return names


def test_a_snapshot_does_not_follow_the_folder(work):
    branch = work.start({"a": "1", "b": "2"})
    work.fill({"a": "changed", "c": "new"})
    (work / "b").unlink()
    assert [(path, branch.read(path)) for path in branch.walk(".")] == [("a", b"1"), ("b", b"2")]
    assert branch.kind("c") is None


def test_hidden_content_is_in_no_search_diff_or_file_of_the_store(work):
    marker = "MARKER-7f3a"
    branch = work.start({"id.key": marker, "keys/a": marker, "a": "plain"}, {"id.key", "keys"})
    assert search(branch.contents(".", bool), "MARKER") == []
    for source in ("id.key", "keys", "keys/a"):
        with pytest.raises(PermissionError):
            branch.move(source, "open")
    branch = branch.write("id.key", b"new").delete("keys")
    changes = work.diff(branch)
    assert [(c.path, c.kind, c.ignored) for c in changes] == [
        ("id.key", "modified", False),
        ("keys/a", "deleted", False),
    ]
    assert not any(marker in patch(work.store, change) for change in changes)
    digest, stored = sha256(marker.encode()), work.stored()
    assert b"plain" in stored
    assert not any(x in stored for x in (marker.encode(), digest.digest()))
    assert digest.hexdigest().encode() not in stored


def test_what_is_copied_is_what_git_does_not_ignore(work):
    rules = "*.log\n!keep.log\n/top\nout/\nlib/**\n!lib/keep\nbad\\\n[z-a]\ncafé\nwith space\r\n"
    names = "a.log keep.log top sub/top out/a sub/out lib/keep lib/drop sub/b.log sub/x x local"
    work.fill(dict.fromkeys([*names.split(), "café", "with space", "\udcff.log", "\udcff"], ""))
    work.fill({".gitignore": rules, "sub/.gitignore": "!b.log\nx\n"})
    git = ["git", "-C", work.folder, "-c", "core.excludesFile="]
    subprocess.run([*git, "init", "-q"], check=True)
    work.fill({".git/info/exclude": "local\n"})
    listed = subprocess.check_output([*git, "ls-files", "-oz", "--exclude-standard"])
    assert list(work.start().walk(".")) == sorted(os.fsdecode(listed).split("\0")[:-1])


def test_a_nested_repository_has_its_own_rules(work):
    branch = work.start({".gitignore": "*.log", "sub/.git": "gitdir: x", "sub/a.log": ""})
    assert list(branch.walk("sub")) == ["sub/a.log"]


def test_live_paths_are_read_from_the_folder(work, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 10)
    branch = work.start({".gitignore": "deps", "deps/a": "1", ".git/HEAD": "", "big": "x" * 11})
    work.fill({"deps/a": "2", "deps/b": "3"})
    branch = branch.write("deps/c", b"4")
    assert [branch.read(path) for path in branch.walk("deps")] == [b"2", b"3", b"4"]
    assert list(branch.walk(".")) == [".gitignore", "deps/c"]
    assert {".git/HEAD", "big", "deps/b"} < set(branch.walk(".", live=True))
    with pytest.raises(OSError, match="too large: 'big'"):
        branch.read("big")


def test_special_files_are_listed_and_never_opened(work, monkeypatch):
    monkeypatch.chdir(work.folder)
    os.mkfifo(".gitignore")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
    branch = work.start()
    assert branch.list(".") == [(".gitignore", "file"), ("socket", "file")]
    for path in branch.walk(".", live=True):
        assert search(branch.contents(path, bool), "") == []
    for path in (".gitignore", "socket"):
        with pytest.raises(OSError, match="Not a regular file"):
            branch.read(path)


def test_unreadable_paths_stay_live(work, monkeypatch):
    real_open = os.open

    def refusing(path, *args, **keywords):  # chmod would not stop root
        if path in ("file", "folder"):
            raise PermissionError(13, "Permission denied")
        return real_open(path, *args, **keywords)

    with monkeypatch.context() as patched:
        patched.setattr(os, "open", refusing)
        branch = work.start({"file": "1", "folder/a": "2", "open": "3"})
        assert list(branch.walk(".", live=True)) == ["file", "open"]
    assert list(branch.walk(".")) == ["open"]
    assert branch.read("folder/a") == b"2"


def test_a_store_inside_the_workspace_is_not_copied(work):
    work.store = Place(work / "state").open()
    assert list(work.start({"a": ""}).walk(".")) == ["a"]
    work.store.close()


def test_a_later_snapshot_reads_only_what_changed(work, reads):
    first = work.start({"a": "1", "b": "2", "sub/c": "3"})
    reads.clear()
    assert work.start().tree == first.tree
    assert reads == []
    assert work.start({"a": "longer"}).read("a") == b"longer"
    assert reads == ["a"]


def test_the_cache_follows_changes_of_rules_and_of_what_is_hidden(work, reads):
    work.start({"sub/a": "", "sub/b": "", ".git/info/exclude": ""})
    assert list(work.start(hide={"sub/a"}).walk("sub")) == ["sub/b"]
    assert list(work.start({".gitignore": "b"}).walk("sub")) == ["sub/a"]
    assert list(work.start({".git/info/exclude": "a"}).walk("sub")) == []
    (work / ".gitignore").unlink()
    assert list(work.start().walk("sub")) == ["sub/b"]


def test_an_edit_within_one_tick_of_the_clock_is_seen(work, monkeypatch):
    real, now = snapshot._stamps, time.time_ns()

    def coarse(handle):
        return {name: (*stamp[:3], now, now) for name, stamp in real(handle).items()}

    monkeypatch.setattr(snapshot, "_stamps", coarse)
    monkeypatch.setattr(time, "time_ns", lambda: now + 1000)
    work.start({"a": "1"})
    assert work.start({"a": "2"}).read("a") == b"2"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_cache_is_harmless(work, reads, damage):
    tree = work.start({"a": "1"}).tree
    file = statcache.location(work.store.home, work.folder)
    file.write_bytes(damage(file.read_bytes()))
    assert work.start().tree == tree


def test_nothing_is_assumed_stored_after_a_rollback(work, reads):
    with pytest.raises(KeyError), work.store.transaction(write=True):
        work.start({"sub/a": "1"}).write("b", b"2")
        raise KeyError
    tree = work.start().write("b", b"2").tree
    other = work.store.place.open()
    branch = Branch(other, work.folder, tree)
    assert [branch.read(path) for path in branch.walk(".")] == [b"2", b"1"]
    other.close()


@pytest.mark.parametrize("limit", ["WORKSPACE_FILES", "WORKSPACE_BYTES"])
def test_a_folder_too_large_is_refused_before_any_copying(work, reads, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(BadInput, match="smaller folder"):
        work.start(dict.fromkeys(["a/a", "b/b", "c"], "x"))
    assert reads == []


def test_a_missing_folder_is_bad_input(work):
    work.folder.rmdir()
    with pytest.raises(BadInput, match="can't be read"):
        work.start()
