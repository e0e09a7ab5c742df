import errno
import shutil

import pytest

from libos import limits
from libos.errors import Denied, InvalidCall
from libos.memory.branch import Branch
from libos.memory.search import search


def test_every_spelling_of_a_path_resolves_to_one(work):
    (work / "alias").symlink_to("a")
    (work / "absolute").symlink_to(work / "a/é.key")
    branch = work.start({"a/é.key": ""}, hide={"a/é.key"})
    forms = ["a/é.key", f"{work.folder}/a/é.key", f"/{work.folder}//a//é.key", "a/../a/./é.key"]
    forms += ["alias/é.key", "absolute", "missing/../alias/é.key", "a/\udcc3\udca9.key"]
    assert {branch.resolve(form) for form in forms} == {"a/é.key"}
    assert {branch.resolve(form) for form in ("", ".", "a/..", str(work.folder))} == {"."}
    assert branch.resolve("alias", follow=False) == "alias"
    assert branch.resolve("alias/new", follow=False) == "a/new"
    assert branch.delete("alias").resolve("alias/x") == "alias/x"


def test_a_workspace_behind_a_link_works_under_both_names(work):
    real, linked = work.folder, work.folder.with_name("linked")
    linked.symlink_to(real)
    tree = work.start({"a": "1"}).tree
    for work.folder in (linked, real):
        branch = work.start()
        assert branch.resolve(f"{real}/a") == branch.resolve(f"{linked}/a") == "a"
        assert branch.tree == tree
    work.folder = linked
    assert work.apply(work.start().write("a", b"2")) == ["a"]
    assert (real / "a").read_text() == "2"


@pytest.mark.parametrize(
    "path", ["..", "a/../../x", "/", "{}-other/a", "{}/../x", "up/x", "out", "deps/out"]
)
def test_a_path_that_leaves_the_workspace_is_denied(work, path):
    work.fill({".gitignore": "deps", "deps/a": ""})
    (work / "up").symlink_to("..")
    (work / "out").symlink_to(work.folder.parent)
    branch = work.start()
    (work / "deps/out").symlink_to("../../x")
    with pytest.raises(Denied) as caught:
        branch.resolve(path.format(work.folder))
    assert caught.value.rules == ["outside-workspace"]


@pytest.mark.parametrize("path", ["a\0", "a" * 256, "a/../" * 1000, "a/" * 200, "loop", "\ud800"])
def test_an_impossible_path_is_an_invalid_call(work, path):
    (work / "loop").symlink_to("loop")
    with pytest.raises(InvalidCall):
        work.start().resolve(path)


@pytest.mark.parametrize("swapped", ["deps", "deps/sub", "deps/sub/a"])
def test_a_link_swapped_in_after_resolving_is_not_followed(work, workspace, swapped):
    other = workspace()
    other.fill({"deps/sub/a": "outside"})
    branch = work.start({".gitignore": "deps", "deps/sub/a": "inside"})
    path = branch.resolve("deps/sub/a")
    shutil.move(work / swapped, work / "aside")
    (work / swapped).symlink_to(other / swapped)
    with pytest.raises(OSError) as caught:
        branch.read(path)
    assert caught.value.errno in (errno.ENOTDIR, errno.ELOOP)


@pytest.mark.parametrize(
    ("call", "code", "path"),
    [
        (("read", "none"), errno.ENOENT, "none"),
        (("read", "d"), errno.EISDIR, "d"),
        (("list", "f"), errno.ENOTDIR, "f"),
        (("walk", "none"), errno.ENOENT, "none"),
        (("write", ".", b""), errno.EISDIR, "."),
        (("write", "f/x", b""), errno.ENOTDIR, "f/x"),
        (("delete", "d/none"), errno.ENOENT, "d/none"),
        (("delete", "."), errno.EBUSY, "."),
        (("move", "f", "d/f"), errno.EEXIST, "d/f"),
        (("move", "d", "d/e"), errno.EINVAL, "d/e"),
    ],
)
def test_errors_are_the_ordinary_ones_with_relative_paths(work, call, code, path):
    branch = work.start({"f": "", "d/f": ""})
    with pytest.raises(OSError) as caught:
        getattr(branch, call[0])(*call[1:])
    assert (caught.value.errno, caught.value.filename) == (code, path)


def test_a_change_leaves_earlier_branches_as_they_were(work):
    first = work.start({"a": "0"})
    left, right = first.write("a", b"1"), first.write("a", b"2")
    again = Branch(work.store, work.folder, left.tree)
    assert [branch.read("a") for branch in (first, again, right)] == [b"0", b"1", b"2"]


def test_search_gives_paths_lines_and_text(work):
    (work / "link").symlink_to("a")
    branch = work.start({"a": "né\r\ntwo né né\n\nné", "binary": "né\0", "b": "x\ny\n"})
    assert search(branch.contents(".", bool), "n.$") == [
        {"path": "a", "line": line, "text": text}
        for line, text in [(1, "né"), (2, "two né né"), (4, "né")]
    ]
    assert [match["line"] for match in search(branch.contents(".", bool), "^$")] == [3]
    assert search(branch.contents("b", bool), r"x\sy") == []


def test_search_shows_where_it_cut(work, monkeypatch):
    monkeypatch.setattr(limits, "SEARCH_MATCHES", 2)
    branch = work.start({"long": "x" * 9000 + "needle" + "x" * 9000, "many": "1\n2\n3\n"})
    [match] = search(branch.contents("long", bool), "needle")
    assert match["text"].strip("x…") == "needle"
    assert (match["text"][0], match["text"][-1], len(match["text"])) == ("…", "…", 502)
    assert len(search(branch.contents("many", bool), "[12]")) == 2
    assert search(branch.contents("many", bool), ".")[2]["text"].startswith("[cut after 2 matches")


@pytest.mark.parametrize("pattern", ["(", "(?=a)", "*", "+a"])
def test_a_bad_pattern_is_named(pattern):
    with pytest.raises(ValueError, match="is not an RE2 regular expression"):
        search([], pattern)
