"""Files through the gate: Confined, as far as `fs.*` goes."""

import os

import pytest

import libos
from tests.stores import stored

MARKER = "marker-7f3a9c"
FILES = [{"op": ["fs.read", "fs.write"], "target": "**"}]
POLICY = """
default: permit
rules:
  - {id: no-keys, effect: deny, op: fs.read, target: "**/*.key"}
  - {id: env, effect: deny, op: fs.read, target: ".env*", except: .env.template}
  - {id: frozen, effect: deny, op: fs.write, target: "**/*.lock"}
  - {id: ask, effect: defer, op: fs.read, target: "private/**"}
"""


@pytest.fixture
def attach(open_kernel, write, folder):
    write("notes/a.txt", "one\ntwo two\n")
    write("notes/b.lock", "")
    write("keys/prod.key", MARKER)
    write("private/diary", "one day")
    kernel = open_kernel(write("policy.yaml", POLICY))

    def attach(grants=FILES):
        return kernel.attach("a", grants=grants, workspace=folder, on_defer="raise")

    attach.kernel = kernel
    return attach


async def test_changes_stay_on_the_branch_until_they_are_applied(attach, folder, write):
    kernel = attach.kernel
    async with attach() as proc:
        await proc.fs.write("new/b.bin", b"\xff")
        await proc.fs.edit("notes/a.txt", "one", "uno")
        await proc.fs.move("new", "moved")
        assert await proc.fs.read_bytes("moved/b.bin") == b"\xff"
        assert await proc.fs.list() == ["keys/", "moved/", "notes/", "policy.yaml", "private/"]
        with pytest.raises(ValueError, match="2 times"):
            await proc.fs.edit("notes/a.txt", "two", "due")
        with pytest.raises(FileNotFoundError, match="new/b.bin"):
            await proc.fs.read("new/b.bin")
        with pytest.raises(UnicodeDecodeError, match="read_bytes"):
            await proc.fs.read("moved/b.bin")
    assert (folder / "notes/a.txt").read_text().startswith("one")
    write("notes/a.txt", "the user's own edit")
    with pytest.raises(libos.Conflict, match=r"notes/a\.txt"):
        kernel.apply(proc.pid)
    assert not (folder / "moved").exists()
    write("notes/a.txt", "one\ntwo two\n")
    fork = kernel.fork(proc.pid)
    assert kernel.apply(proc.pid) == ["moved/b.bin", "notes/a.txt"]
    assert (folder / "notes/a.txt").read_text() == "uno\ntwo two\n"
    assert kernel.diff(proc.pid) == [] != kernel.diff(fork)
    kernel.discard(fork)
    assert kernel.diff(fork) == []


async def test_four_spellings_of_a_denied_file_are_one_path_in_the_log(attach, folder):
    (folder / "link").symlink_to("keys/prod.key")
    paths = ["keys/prod.key", folder / "keys/prod.key", "keys//prod.key", "keys/../keys/prod.key"]
    async with attach() as proc:
        for path in [*paths, "link"]:
            with pytest.raises(libos.Denied) as caught:
                await proc.fs.read(path)
            assert caught.value.rules == ["no-keys"]
    assert {(step.target, step.verdict) for step in attach.kernel.log(proc.pid)} == {
        ("keys/prod.key", "deny")
    }


async def test_a_denied_files_content_gets_out_by_no_route(attach, home):
    async with attach() as proc:
        assert await proc.fs.search("marker") == []
        assert await proc.fs.list("keys") == []
        for attempt in (
            proc.fs.search("marker", "keys/prod.key"),
            proc.fs.move("keys/prod.key", "open.txt"),
            proc.fs.move("keys", "elsewhere"),
            proc.fs.edit("keys/prod.key", "mark", "x"),
        ):
            with pytest.raises(libos.Denied):
                await attempt
        await proc.fs.write("keys/prod.key", "replaced")
    kernel = attach.kernel
    assert MARKER not in "".join(map(kernel.patch, kernel.diff(proc.pid)))
    assert MARKER.encode() not in stored(home)


async def test_a_search_skips_what_needs_approval_and_a_folder_is_judged_file_by_file(attach):
    async with attach() as proc:
        assert [match["path"] for match in await proc.fs.search("^one")] == ["notes/a.txt"]
        with pytest.raises(libos.Denied, match=r"notes/b\.lock"):
            await proc.fs.delete("notes")
        with pytest.raises(libos.Denied, match=r"x\.lock"):
            await proc.fs.move("notes/a.txt", "x.lock")
        with pytest.raises(libos.Deferred):
            await proc.fs.move("private/diary", "diary")
    assert attach.kernel.diff(proc.pid) == []


async def test_an_exception_to_a_deny_holds_and_new_files_are_covered(attach, write):
    write(".env.template", "KEY=")
    async with attach() as proc:
        assert await proc.fs.read(".env.template") == "KEY="
        write(".env.qa", MARKER)
        with pytest.raises(libos.Denied):
            await proc.fs.read(".env.qa")


async def test_narrow_grants_list_and_search_only_what_they_cover(attach):
    async with attach([{"op": "fs.read", "target": "notes/*.txt"}]) as proc:
        assert await proc.fs.list() == ["notes/"]
        assert await proc.fs.list("notes") == ["a.txt"]
        assert len(await proc.fs.search("o")) == 2
        with pytest.raises(libos.Denied, match="No grant"):
            await proc.fs.list("keys")


async def test_nothing_outside_the_workspace_is_reached(attach, folder, kernel):
    (folder / "out").symlink_to("/etc")
    async with attach() as proc:
        for path in ("../x", "/etc/hostname", "out/hostname"):
            with pytest.raises(libos.Denied, match="outside the workspace"):
                await proc.fs.read(path)
    async with kernel.attach("b", grants=FILES) as proc:
        with pytest.raises(libos.Denied, match="no workspace"):
            await proc.fs.read("notes/a.txt")


def test_no_grant_reaches_the_store_or_writes_the_loaded_code(open_kernel, image, write, folder):
    write("helper.py", "")
    write("policy.yaml", "default: permit")
    body = """
    import helper
    refused = []
    for call in (
        *map(proc.fs.read, ["state/key", "STATE/log.db", "alias/key"]), proc.fs.delete("state"),
        *(proc.fs.write(n, "") for n in ["agent.py", "Bank.py", "agent.yaml", "policy.yaml"]),
    ):
        try:
            await call
        except libos.Denied as error:
            refused += error.rules
    return refused, await proc.fs.search("[0-9a-f]{64}")
    """
    (folder / "alias").symlink_to("state")
    path = image(body, "policy: policy.yaml\ngrants: [{op: [fs.read, fs.write]}]")
    report = open_kernel(home=folder / "state").run(path)
    assert report.result == (["libos-store"] * 4 + ["loaded-code"] * 4, [])


def test_a_home_folder_has_to_be_named(kernel, image, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    path = image("return await proc.fs.list()", "grants: [{op: fs.read}]")
    with pytest.raises(libos.BadInput, match="--workspace"):
        kernel.run(path)
    assert kernel.run(path, workspace=folder).result == sorted(os.listdir(folder))


async def test_a_name_that_is_not_utf8_is_an_invalid_call(attach, folder):
    os.symlink("\udcff", folder / "link")
    async with attach() as proc:
        for call in (
            proc.fs.read_bytes("\udcff"),
            proc.fs.read("link"),
            proc.fs.write("\udcff", ""),
            proc.fs.list("\ud800"),
            proc.fs.move("notes/a.txt", "\udcff"),
            proc.exec("cat \udcff"),
        ):
            with pytest.raises(libos.InvalidCall, match="not valid UTF-8"):
                await call
        assert await proc.fs.read("notes/a.txt") == "one\ntwo two\n"


async def test_a_file_named_head_is_denied_only_if_git_would_accept_it(attach, folder, write):
    write("Head/head", "text")
    write("refs/name", "ref: refs/heads/main\n")
    os.symlink("refs/heads/main", folder / "link")
    async with attach() as proc:
        await proc.fs.write("bin/head", "#!/bin/sh\n")
        await proc.fs.edit("bin/head", "sh", "bash")
        await proc.fs.move("Head", "HEAD")
        await proc.fs.delete("HEAD")
        for call in (
            proc.fs.write("HEAD", "ref: refs/heads/main\n"),
            proc.fs.write("HEAD", b"a" * 40),
            proc.fs.write(".git/hooks/head", "text"),
            proc.fs.edit("bin/head", "#!", "ref: refs"),
            proc.fs.move("refs/name", "HEAD"),
            proc.fs.move("link", "HEAD"),
        ):
            with pytest.raises(libos.Denied) as caught:
                await call
            assert caught.value.rules == ["baseline-git"]
    assert [change.path for change in attach.kernel.diff("a")] == ["Head/head", "bin/head"]
