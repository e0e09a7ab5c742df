import os
from hashlib import sha256

import pytest

from libos import limits
from libos.errors import LibosError, Tampered
from libos.memory import gc
from libos.memory.private import pinned

FILES = {".gitignore": "deps", "deps/a": "", **{f"d/{n}": str(n) for n in range(70)}}


def collect(work, *branches, blobs=(), undos=()):
    return gc.collect(work.store, lambda: ({b.tree for b in branches}, {*blobs}, {*undos}))


def has(work, data):
    return not work.store.missing_blobs([sha256(data).hexdigest()])


def test_only_what_nothing_refers_to_is_freed(work):
    start = work.start(FILES)
    kept = start.write("deps/a", b"kept")
    start.write("x", b"plain").write("y", b"lost" * 1000)
    freed = collect(work, start, kept, blobs=[sha256(b"plain").hexdigest()])
    assert freed.blobs == 5 and freed.bytes > 4000
    assert has(work, b"plain") and not has(work, b"lost" * 1000)
    assert len([kept.read(path) for path in kept.walk(".")]) == 72
    assert work.apply(kept) == ["deps/a"]
    assert len(os.listdir(work.store.home / "stat-cache")) == 1


def test_a_snapshot_after_everything_was_freed_is_whole(work):
    work.start(FILES)
    collect(work)
    assert work.store.query("SELECT * FROM blobs") == []
    assert os.listdir(work.store.home / "stat-cache") == []
    assert work.start().read("d/7") == b"7"


def test_an_undo_is_kept_only_while_it_is_on_record(work):
    branch = work.start(FILES).delete("d")
    work.apply(branch)
    collect(work, undos=[work.applied.undo])
    assert len(work.undo()) == 71
    work.apply(work.start().delete("d"))
    collect(work)
    assert os.listdir(work.store.home / "undo") == []


def test_nothing_is_freed_beside_a_pin_or_from_a_damaged_store(work, monkeypatch):
    monkeypatch.setattr(limits, "GC_WAIT_SECONDS", 0.05)
    with pinned(work.store), pytest.raises(LibosError, match="still being written"):
        work.start(FILES)
        collect(work)
    with pytest.raises(Tampered):
        gc.collect(work.store, lambda: ({"00" * 32}, set(), set()))
    assert has(work, b"7")


def test_a_running_command_keeps_its_layers(box):
    start = box.start(FILES)
    box.show(start, "true")
    branch = start.write("d/7", b"seven")
    with box.stage(branch) as stage:
        collect(box, branch)
        assert box.inside(stage, "cat d/7 d/8; echo > new") == "seven8"
        assert stage.collect() != branch.tree
    assert box.show(branch.delete("d/7"), "cat d/8") == "8"
    collect(box, branch)
    assert [*box.store.home.glob("layers/*/*"), *box.store.home.glob("stages/*")] == []
    assert not has(box, b"7")
