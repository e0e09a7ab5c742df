from dataclasses import replace

import pytest

from libos.errors import BadInput, Conflict
from libos.memory.apply import apply
from libos.memory.changes import diff, patch, touched
from libos.memory.rebase import rebase

FILES = {".gitignore": "deps", "a": "a", "d/b": "b", "d/c": "c", "deps/e": "e", "deps/sub/f": "f"}


def rebased(work, branch, onto, *keep):
    return replace(branch, tree=rebase(work.store, work.base, branch.tree, onto.tree, *keep))


def test_changes_to_different_paths_are_joined(work):
    start = work.start(FILES)
    ours = start.write("a", b"1").delete("d").write("deps/sub/f", b"2").write("n/x", b"")
    theirs = start.write("a", b"1").write("d/new", b"").delete("deps/e").write("n/y", b"")
    joined = rebased(work, ours, theirs)
    assert work.apply(joined) == ["a", "d/b", "d/c", "d/new", "deps/e", "deps/sub/f", "n/x", "n/y"]


def test_new_folders_in_a_live_one_are_carried_over(work):
    start = work.start(FILES)
    joined = rebased(work, start.write("deps/x/y/z", b""), start.write("a", b"1"))
    assert work.apply(joined) == ["a", "deps/x/y/z"]


@pytest.mark.parametrize(
    ("ours", "theirs", "path"),
    [
        (lambda b: b.write("a", b"1"), lambda b: b.write("a", b"2"), "a"),
        (lambda b: b.delete("d"), lambda b: b.write("d/b", b"2"), "d/b"),
        (lambda b: b.write("deps/e", b"1"), lambda b: b.delete("deps"), "deps/e"),
        (lambda b: b.write("n/x", b""), lambda b: b.write("n", b""), "n"),
        (lambda b: b.delete("d").write("d", b""), lambda b: b.write("d/new", b""), "d"),
    ],
)
def test_other_changes_to_the_same_path_conflict_either_way(work, ours, theirs, path):
    start = work.start(FILES)
    for one, other in ((ours, theirs), (theirs, ours)):
        with pytest.raises(Conflict) as caught:
            rebased(work, one(start), other(start))
        assert caught.value.paths == [path]


def test_each_path_can_be_left_out(work):
    start = work.start(FILES)
    branch = start.delete("d").delete("deps").write("n/x/y", b"").write("n/z", b"")
    branch = branch.write("e/f", b"").delete("e/f").write("a", b"1")
    changes = touched(work.store, work.folder, work.base, branch.tree)
    for left, *_ in changes:
        for keep in (left.__ne__, left.__eq__):
            tree = rebased(work, branch, start, keep).tree
            assert touched(work.store, work.folder, work.base, tree) == [
                c for c in changes if keep(c[0])
            ]


def test_any_two_trees_can_be_compared(work):
    start = work.start(FILES)
    one = start.write("deps/e", b"1").delete("deps/sub").write("a", b"1")
    other = work.start({"d/b": "edited", "d/c": "c"}).write("deps/new", b"")
    forth, back = (
        diff(work.store, work.folder, a.tree, b.tree) for a, b in ((one, other), (other, one))
    )
    assert [(c.path, c.kind) for c in forth] == [
        ("a", "modified"),
        ("d/b", "modified"),
        ("deps/e", "modified"),
        ("deps/new", "added"),
        ("deps/sub/f", "added"),
    ]
    assert [(c.path, c.new, c.old) for c in back] == [(c.path, c.old, c.new) for c in forth]
    assert "new content is not in the store" in patch(work.store, forth[2])
    with pytest.raises(BadInput, match="not in the store"):
        apply(work.store, work.folder, forth, label="")
