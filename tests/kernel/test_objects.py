import subprocess
import sys

import pytest

import libos
from tests.stores import alter, another

MEMORY = ["memory.read", "memory.write"]
NOTES = [{"op": MEMORY, "target": "notes/*"}]
FILES = {"op": ["fs.read", "fs.write"], "target": "**"}
TASK = {
    "type": "object",
    "required": ["title"],
    "properties": {"title": {"type": "string"}, "hours": {"items": {"maximum": 8}}},
}


def keys(page):
    return [entry.key for entry in page.entries]


async def test_a_bare_key_is_private_and_needs_no_grant(open_kernel, write):
    kernel = open_kernel(write("policy.yaml", "default: deny\n"))
    with kernel.attach("a") as a, kernel.attach("b") as b:
        await a.memory.put("plan", {"x": (1, b"\xff")})
        assert await a.memory.get("plan") == {"x": (1, b"\xff")}
        assert keys(await a.memory.list()) == keys(await a.memory.search("plan")) == ["plan"]
        assert await b.memory.get("plan", "none") == "none"
        assert keys(await b.memory.list()) == keys(await b.memory.search("plan")) == []
        for key in (f"/{a.pid}/plan", "notes/a", "", "a\n", "x" * 600, 5):
            with pytest.raises(libos.Denied):
                await b.memory.get(key)
    assert kernel.memory_get("plan", pid="a").version == 1
    assert keys(kernel.memory_list()) == keys(kernel.memory_search("plan")) == []


async def test_versions_outlive_a_run_and_know_their_writers(kernel):
    with kernel.attach("a", grants=NOTES) as a:
        assert await a.memory.put("notes/n", "one", version=0) == 1
    with kernel.attach("b", grants=NOTES) as b:
        with pytest.raises(libos.Conflict, match="is at version 1"):
            await b.memory.put("notes/n", "lost", version=0)
        assert await b.memory.put("notes/n", None, version=1) == 2
        assert await b.memory.get("notes/n", "none") is None
        assert [await b.memory.delete("notes/n") for _ in "12"] == [True, False]
        assert await b.memory.read("notes/n") is None
        assert keys(await b.memory.list("notes/")) == []
        assert await b.memory.put("notes/n", "again", version=0) == 4
        assert (await b.memory.read("notes/n", 1)).value == "one"
        assert keys(await b.memory.search("one", "notes/")) == []
        first = await b.memory.history("notes/n", limit=3)
        rest = await b.memory.history("notes/n", after=first.next)
    made = [(it.version, it.pid, it.step, it.deleted) for it in first.entries + rest.entries]
    assert made[1:] == [(3, b.pid, 4, True), (2, b.pid, 2, False), (1, a.pid, 1, False)]
    assert rest.next is None
    kernel.verify()


@pytest.mark.slow
def test_compare_and_set_is_exact_across_os_processes(kernel):
    code = f"""if 1:
        import libos
        with libos.Kernel() as kernel, kernel.attach("adder", grants={NOTES}) as proc:
            added = 0
            while added < 100:
                seen = proc.sync(proc.memory.read("notes/n"))
                n, version = (seen.value, seen.version) if seen else (0, 0)
                try:
                    proc.sync(proc.memory.put("notes/n", n + 1, version=version))
                    added += 1
                except libos.Conflict:
                    pass
    """
    adders = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    assert [adder.wait() for adder in adders] == [0] * 3
    found = kernel.memory_get("notes/n")
    assert (found.value, found.version) == (300, 300)
    kernel.verify()


async def test_a_type_binds_every_writer_until_a_later_version_replaces_it(kernel):
    async def put(value, **settings):
        with kernel.attach("writer", grants=NOTES, **settings) as proc:
            return await proc.memory.put("notes/t", value)

    with kernel.attach("declares", schemas={"notes/*": TASK}):
        pass
    with pytest.raises(ValueError, match=r"notes/\*: value.hours\[1\]: 9 is greater"):
        await put({"title": "t", "hours": [1, 9]})
    with pytest.raises(ValueError, match=r"value.hours\[0\]: nan"):
        await put({"title": "t", "hours": [float("nan")]})
    with pytest.raises(ValueError, match="'title' is a required"):
        await put({}, schemas={"notes/*": {}})
    assert await put({"title": "t"}) == 1
    assert await put(5, schemas={"notes/*": {"version": 2, "type": "integer"}}) == 2
    with pytest.raises(ValueError, match="not of type 'integer'"):
        await put({"title": "t"})
    kernel.verify()
    alter(kernel.home, "DELETE FROM types")
    with pytest.raises(libos.Tampered, match="types"):
        kernel.verify()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"schemas": {"a/*": {"type": "text"}}}, "type"),
        ({"schemas": {"a/*": {"$ref": "other.json"}}}, "no other schema is fetched"),
        ({"schemas": {"a/*": {"pattern": "(?=a)"}}}, "RE2"),
        ({"schemas": {"a/*": {"patternProperties": {"a": {}}}}}, "is not supported"),
        ({"schemas": ["a"]}, "must map"),
        ({"window": "8k"}, "tokens"),
    ],
)
def test_a_bad_setting_is_refused_at_the_start(settings, said, kernel):
    with pytest.raises(libos.BadInput, match=said):
        kernel.attach("a", **settings)


async def test_a_costly_check_ends(kernel, monkeypatch):
    monkeypatch.setattr("libos.limits.SCHEMA_STEPS", 2000)
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(20)}
    schemas = {
        "regex": {"pattern": "^(a+)+$"},
        "loop": {"$ref": "#"},
        "wide": {"$ref": "#/$defs/d0", "$defs": {**doubling, "d20": {}}},
        "nowhere": {"$ref": "#/$defs/none"},
    }
    with kernel.attach("a", schemas=schemas) as proc:
        for key, said in zip(
            schemas, ["not match", "too long", "too long", "applied"], strict=True
        ):
            with pytest.raises(ValueError, match=said):
                await proc.memory.put(key, "a" * 64 + "!")


async def test_what_may_not_be_read_changes_no_page(open_kernel, write, tmp_path):
    policy = write(
        "policy.yaml",
        "default: permit\nrules: [{id: shut, effect: deny, op: memory.read, target: '*-shut'}]",
    )

    async def pages(home, hidden):
        kernel = open_kernel(policy, home=tmp_path / home, database=another(home))
        with kernel.attach("writer", grants=[{"op": MEMORY}]) as proc:
            for n in range(5):
                await proc.memory.put(f"notes/{n}", {"text": f"Red apples, café {n}"})
                for key in hidden:
                    await proc.memory.put(key.format(n), "apple " * n)
        grants = [{**NOTES[0], "except": "notes/*-own"}]
        with kernel.attach("reader", grants=grants) as proc:
            found = []
            for call, *args in [(proc.memory.list,), (proc.memory.search, "APPLE cafe")]:
                after = None
                for _ in range(3):
                    entries, after = await call(*args, "notes/", after=after, limit=2)
                    found.append(([(it.key, it.value) for it in entries], after))
            for key in ("notes/1-shut", "notes/absent"):
                with pytest.raises(ValueError, match="page before"):
                    await proc.memory.search("apple", "notes/", after=f"1:{key}")
            assert len(keys(await proc.memory.search("apple", "notes/"))) == 5
            with pytest.raises(libos.Denied):
                await proc.memory.search("apple", "other/")
        return found

    alone = await pages("alone", [])
    assert alone == await pages("among", ["notes/{}-shut", "notes/{}-own", "other/{}"])
    assert [key[-1] for entries, _ in alone for key, _ in entries] == [*"0123443210"]
    assert alone[-1] == ([("notes/0", "text Red apples, café 0")], None)


async def test_a_query_stays_text(kernel):
    with kernel.attach("a") as proc:
        await proc.memory.put("a", "cats")
        await proc.memory.put("b", 'dogs OR "cats" text:near')
        assert keys(await proc.memory.search("dogs OR cats")) == ["b"]
        assert keys(await proc.memory.search('"cats\0 text:near * (')) == ["b"]
        assert keys(await proc.memory.search("ca*")) == []
        with pytest.raises(ValueError, match="1 to 32 words"):
            await proc.memory.search('"')


def test_a_fork_and_its_children_see_the_past_and_write_apart(kernel, image, child):
    grants = f"grants: [{{op: spawn}}, {NOTES[0]}]"
    child("await proc.memory.put('notes/c', await proc.memory.get('notes/n'))", f"grants: {NOTES}")
    body = """
        await proc.memory.put("own", "kept")
        await proc.memory.put("notes/n", 1)
        await proc.memory.put("notes/n", await proc.memory.get("notes/n") + 1)
        await proc.wait(await proc.spawn("worker"))
        listed = [it.key for it in (await proc.memory.list("notes/")).entries]
        found = [it.key for it in (await proc.memory.search("later", "notes/")).entries]
        return [await proc.memory.get(key) for key in ("own", "notes/c")], listed, found
    """
    source = kernel.run(image(body, grants))
    assert source.result == (["kept", 2], ["notes/c", "notes/n"], [])
    with kernel.attach("other", grants=NOTES) as other:
        for key in "ncz":
            other.sync(other.memory.put(f"notes/{key}", "later"))
    fork = kernel.fork(source.pid, at=2)
    assert kernel.resume(fork).result == source.result
    assert kernel.resume(kernel.fork(fork, at=4)).result == source.result
    assert kernel.memory_get("notes/n", pid=kernel.fork(fork, at=1)) is None
    assert [kernel.memory_get(f"notes/{key}").value for key in "nc"] == ["later"] * 2
    assert [it.pid for it in kernel.memory_history("notes/n", pid=fork).entries] == [
        fork,
        source.pid,
    ]
    kernel.replay(fork)
    kernel.verify()


async def test_a_value_is_stored_once_and_no_leaf_has_it_or_its_key(kernel):
    with kernel.attach("a", grants=NOTES) as proc:
        await proc.memory.put("notes/MARKED-KEY", "MARKED-VALUE")
    rows = alter(kernel.home, "SELECT leaf, coalesce(payload, leaf) FROM records")
    assert not any(b"MARKED" in leaf for leaf, _ in rows)
    assert sum(payload.count(b"MARKED-VALUE") for _, payload in rows) == 1


@pytest.mark.parametrize(
    ("sql", "on_reading"),
    [
        ("UPDATE objects SET name = 'notes/a', version = 2 WHERE name = 'other/b'", True),
        ("UPDATE objects SET version = 7", True),
        ("UPDATE objects SET position = position - 1", True),
        ("DELETE FROM objects WHERE name = 'other/b'", False),
        pytest.param(
            "INSERT INTO words (rowid, text) SELECT max(position), 'planted' FROM objects",
            False,
            marks=pytest.mark.sqlite,
        ),
        pytest.param(
            "INSERT INTO words (words) VALUES ('delete-all')", False, marks=pytest.mark.sqlite
        ),
    ],
)
async def test_an_altered_index_is_not_believed(sql, on_reading, kernel):
    with kernel.attach("a", grants=[{"op": MEMORY}]) as proc:
        await proc.memory.put("notes/a", "open")
        await proc.memory.put("other/b", "closed")
    kernel.verify()
    alter(kernel.home, sql)
    with pytest.raises(libos.Tampered, match="index of objects"):
        kernel.verify()
    if on_reading:
        with pytest.raises(libos.Tampered):
            kernel.memory_get("notes/a")


async def test_files_move_in_and_out_under_both_kinds_of_grant(open_kernel, write):
    rules = """
        default: permit
        rules:
          - {id: in, effect: deny, op: memory.write, target: notes/s, args: {value: {eq: PIN}}}
          - {id: out, effect: deny, op: fs.write, target: s, args: {data: {regex: .*PIN.*}}}
    """
    kernel, work = open_kernel(write("policy.yaml", rules)), write("work/a", "PIN").parent
    (work / "raw").write_bytes(b"\xff\x00")
    (work / "t.json").write_text('\ufeff{"title": "t"}')
    (work / "shut").write_text("x")
    grants, schemas = [*NOTES, {**FILES, "except": "shut"}], {"notes/t": TASK}
    with kernel.attach("a", grants=grants, workspace=work, schemas=schemas) as proc:
        memory = proc.memory
        for key, path in [("notes/a", "a"), ("raw", "raw")]:
            await memory.from_file(key, path)
            await memory.to_file(key, "copy")
            assert await proc.fs.read_bytes("copy") == (work / path).read_bytes()
        assert keys(await memory.search("pin", "notes/")) == ["notes/a"]
        with pytest.raises(ValueError, match="not of type 'object'"):
            await memory.from_file("notes/t", "t.json")
        await memory.from_file("notes/t", "t.json", parse=True)
        assert await memory.get("notes/t") == {"title": "t"}
        for key, path in [("other/a", "a"), ("notes/a", "shut"), ("raw", "shut")]:
            for move in (memory.from_file, memory.to_file):
                with pytest.raises(libos.Denied):
                    await move(key, path)
        with pytest.raises(libos.Denied, match="Rule in"):
            await memory.from_file("notes/s", "a")
        with pytest.raises(libos.Denied, match="Rule out"):
            await memory.to_file("notes/a", "s")
        with pytest.raises(FileNotFoundError):
            await memory.from_file("notes/a", "absent")
        with pytest.raises(ValueError, match="no object"):
            await memory.to_file("notes/absent", "a")
    kernel.verify()


def test_a_fork_that_a_supervisor_makes_writes_apart(kernel, child, image):
    child("await proc.memory.put('notes/who', proc.pid)", "grants: [{op: memory.write}]")
    body = """
        await proc.wait(first := await proc.spawn("worker"))
        await proc.resume(fork := await proc.fork(first, at=0))
        await proc.wait(fork)
        return first == await proc.memory.get("notes/who")
    """
    grants = "grants: [{op: [spawn, supervise, memory.read, memory.write]}]"
    assert kernel.run(image(body, grants)).result is True


async def test_a_private_write_is_charged_and_an_old_schema_gives_way(kernel):
    kernel.attach("new", schemas={"t/*": {"type": "object", "version": 2}})
    old = {"schemas": {"t/*": {"type": "string"}}, "budget": {"calls": 2}}
    async with kernel.attach("old", grants=[{"op": "memory.write"}], **old) as proc:
        await proc.memory.put("t/a", {})
        await proc.memory.put("mine", 1)
        with pytest.raises(libos.BudgetExceeded):
            await proc.memory.put("mine", 2)
        assert await proc.memory.get("mine") == 1


def test_an_approver_sees_what_would_move_between_a_file_and_an_object(open_kernel, write, folder):
    write("in.txt", "from the file")
    rule = "default: permit\nrules: [{id: ask, effect: defer, op: [fs.write, memory.write]}]"
    kernel = open_kernel(libos.Policy.parse(rule))
    grants = [{"op": ["fs.read", "fs.write", "memory.write"]}]
    with kernel.attach("a", grants=grants, workspace=folder, on_defer="raise") as proc:
        proc.sync(proc.memory.put("mine", "from the object"))
        for move in (proc.memory.from_file("pub/a", "in.txt"), proc.memory.to_file("mine", "out")):
            with pytest.raises(libos.Deferred):
                proc.sync(move)
    load, save = kernel.approvals()
    assert (load.args["value"], save.args["data"]) == ("from the file", "from the object")
