"""The stored format, built here by hand from its description in docs/workspaces.md."""

import os
import time
from hashlib import sha256

import cbor2
import pytest

from libos.errors import StoreError
from libos.memory.branch import Branch
from libos.memory.nodes import EMPTY, Entry
from libos.memory.trees import Trees

TIME = 1_700_000_000_123_456_789


def start(work, files=None):
    work.fill(files or {})
    for path in work.folder.iterdir():
        os.utime(path, ns=(TIME, TIME), follow_symlinks=False)
    return work.start()


def put(store, value):
    data = value if isinstance(value, bytes) else cbor2.dumps(value)
    store.put_blobs({sha256(data).hexdigest(): data})
    return sha256(data).digest()


def file(store, data=b"x", mode=0o644):
    return ["file", mode, put(store, data), len(data), False, TIME]


def branch_of(work, files, seen=b""):
    return Branch(work.store, work.folder, put(work.store, ["tree", 1, files, seen]).hex())


def test_modes_links_empty_folders_and_odd_names_are_stored_as_specified(work):
    store = work.store
    work.fill({"\udcff\n": "x", ".git": ""})
    (work / "\udcff\n").chmod(0o751)
    (work / "empty").mkdir(0o700)
    (work / "link").symlink_to("\udcfe")
    link_mode = (work / "link").lstat().st_mode & 0o777
    rows = {
        b".git": ["live", 0, b"", 0, False, 0],
        b"empty": ["folder", 0o700, b"", 0, False, TIME],
        b"link": ["link", link_mode, put(store, b"\xfe"), 1, False, TIME],
        b"\xff\n": file(store, mode=0o751),
    }
    indexes = put(store, ["leaf", {b".git/index\0.": ["file", 0, b"", 0, True, 0]}])
    seen = put(store, ["leaf", {b".": ["folder", 0, indexes, 0, False, 0]}])
    assert start(work).tree == branch_of(work, put(store, ["leaf", rows]), seen).tree


def test_a_large_table_fans_out_as_specified_whatever_its_history(work, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: TIME)
    names = [b"%d" % number for number in range(65)]
    leaves = [{} for _ in range(16)]
    for name in sorted(names):
        leaves[sha256(name).digest()[0] >> 4][name] = file(work.store)
    slots = [put(work.store, ["leaf", leaf]) if leaf else b"" for leaf in leaves]
    small = start(work, {name.decode(): "x" for name in names[1:]})
    large = small.write("0", b"x")
    assert large.tree == branch_of(work, put(work.store, ["fan", 65, slots])).tree
    assert large.delete("0").tree == small.tree


def test_a_write_into_a_large_folder_stores_little(work, monkeypatch):
    trees, sizes = Trees(work.store), []
    entry = Entry("file", 0o644, trees.add(b""))
    table = trees.update(EMPTY, {f"file-{number}": entry for number in range(10_000)})
    tree = trees.commit(trees.root(work.start().tree)._replace(files=table))
    monkeypatch.setattr(work.store, "put_blobs", lambda new: sizes.extend(map(len, new.values())))
    Branch(work.store, work.folder, tree).write("new", b"x")
    assert 0 < sum(sizes) < 5000


@pytest.mark.parametrize("name", [b"..", b".", b"", b"../x", b"/x", b"a\0"])
@pytest.mark.parametrize("table", ["files", "seen"])
def test_a_tree_with_a_name_that_leads_elsewhere_is_refused(work, name, table):
    work.start()
    leaf = put(work.store, ["leaf", {name: file(work.store)}])
    branch = branch_of(work, *([leaf] if table == "files" else [b"", leaf]))
    with pytest.raises(StoreError):
        work.apply(branch)
    assert list(work.folder.parent.rglob("*")) == [work.folder]


@pytest.mark.parametrize(
    "node",
    [
        b"\xff",
        b"",
        ["tree", 1, b"", b""],
        ["fan", 99, [b""] * 16],
        ["leaf", {"text": ["file", 0o644, b"", 0, False, 0]}],
        ["leaf", {b"setuid": ["file", 0o4755, b"", 0, False, 0]}],
        ["leaf", {b"a": ["device", 0, b"", 0, False, 0]}],
    ],
)
def test_a_malformed_node_is_refused(work, node):
    with pytest.raises(StoreError, match="malformed"):
        branch_of(work, put(work.store, node)).list(".")


def test_a_table_that_repeats_its_nodes_is_refused(work):
    table = put(work.store, ["leaf", {b"a": file(work.store)}])
    for _ in range(30):
        table = put(work.store, ["fan", 99, [table] * 16])
    with pytest.raises(StoreError, match="malformed"):
        branch_of(work, table).list(".")
