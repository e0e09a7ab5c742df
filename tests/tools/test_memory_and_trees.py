import pytest

import libos
from tests.scripted_model import Say

FILES = {"op": ["fs.read", "fs.write"], "target": "**"}
NOTES = {"op": ["memory.read", "memory.write"], "target": "notes/*"}


def calls(*pairs):
    return Say(calls=list(pairs))


@pytest.mark.parametrize(
    ("op", "tools"),
    [
        ("memory.read", "memory_get memory_search"),
        ("memory.write", "memory_put memory_delete"),
        ("spawn", "spawn wait"),
        ("send", "send recv sleep"),
        ("supervise", "sleep watch_process control_process"),
    ],
)
def test_one_grant_brings_only_its_own_tools(op, tools, agent, model):
    agent.run("Done.", grants=[{"op": op}])
    assert [*model.requests[0].tools] == tools.split()


def test_a_model_keeps_objects_and_learns_of_its_mistakes(agent, model):
    (agent.workspace / "in").write_text("never shown")
    turn = calls(
        ("memory_put", {"key": "notes/task", "value": '{"title": 5}'}),
        ("memory_put", {"key": "notes/task", "value": {"title": "Buy pears"}}),
        ("memory_put", {"key": "notes/task", "value": "{}", "version": 0}),
        ("memory_get", {"key": "notes/task"}),
        ("memory_search", {"prefix": "notes/", "words": "pear"}),
        ("memory_put", {"key": "own", "value": "1.10"}),
        ("memory_get", {"key": "own"}),
        ("file_to_memory", {"key": "notes/f", "path": "in"}),
        ("memory_to_file", {"key": "notes/f", "path": "out"}),
        ("memory_delete", {"key": "notes/task"}),
        ("memory_search", {"prefix": "notes/"}),
        ("memory_get", {"key": "other/x"}),
    )
    schemas = {"notes/task": {"properties": {"title": {"type": "string"}}}}
    assert agent.run(turn, "Done.", grants=[FILES, NOTES], schemas=schemas).changed
    expected = [
        "value.title: 5 is not of type 'string'",
        "as version 1",
        "is at version 1",
        f'Version 1, by process {agent.pid}.\n{{"title": "Buy pears"}}',
        "notes/task: title Buy pears",
        "as version 1",
        "\n1.10",
        "Stored notes/f",
        "Wrote out.",
        "Deleted",
        "notes/f",
        "Denied: ",
    ]
    for part, result in zip(expected, model.results(), strict=True):
        assert part in result
    assert "never shown" not in str(model.requests[-1].body)
    assert "notes/task must fit" in model.requests[0].tools["memory_put"]["description"]
    assert agent.replays()


def test_a_model_spawns_a_narrower_copy_and_merges_its_files(agent, model):
    def step(request):
        if "Write a file." in str(request.body.get("system") or request.body["messages"][0]):
            assert set(request.tools) == {"write_file", "delete_file"}
            writes = [("write_file", {"path": path, "content": "made"}) for path in ("out/a", "b")]
            return " ".join(request.results) or calls(*writes)
        if len(request.results) == 2:
            pid = {"pid": request.results[1]}
            return calls(("wait", pid), ("merge", pid), ("read_file", {"path": "out/a"}))
        return "|".join(request.results)

    copy = {"goal": "Go.", "instructions": "Write a file."}
    grants = [{"op": "exec"}], [{"op": "fs.write", "target": "out/**"}]
    spawns = calls(*[("spawn", {**copy, "grants": each}) for each in grants])
    report = agent.run(spawns, *[step] * 4, grants=[FILES, {"op": "spawn", "target": "agent"}])
    wider, _, result, merged, read = report.result.split("|")
    assert wider.startswith("Denied: ")
    assert result.startswith("Wrote out/a. Denied: ")
    assert (merged, read) == ("Merged:\nout/a", "made")
    assert "copy of yourself" in model.requests[0].tools["spawn"]["description"]
    assert agent.replays()


def test_a_model_cannot_spawn_by_path(agent, model):
    (agent.workspace / "x.yaml").write_text("program: x.py:main")
    paths = ["workspace/x", "x.yaml", "x.yml", "../x", str(agent.workspace / "x"), "..", "x\n"]
    spawns = calls(*[("spawn", {"image": path, "goal": ""}) for path in paths])
    agent.run(spawns, "Done.", grants=[{"op": "spawn"}])
    assert ["bare name" in result for result in model.results()] == [True] * len(paths)
    assert agent.steps("spawn") == []


def test_a_model_talks_to_a_child_watches_it_and_kills_it(agent, model):
    (agent.folder / "echo.yaml").write_text("program: host.py:main\ngrants: [{op: send}]")
    host = """
        async def main(proc, goal):
            while True:
                await proc.send(proc.parent, (await proc.recv()).upper())
    """
    first = calls(
        ("spawn", {"image": "echo", "goal": ""}),
        ("send", {"to": "echo", "message": "hello"}),
        ("recv", {}),
        ("sleep", {"seconds": 0.001}),
        ("recv", {"timeout": 0}),
        ("watch_process", {"process": "echo"}),
        ("control_process", {"process": "echo", "action": "kill"}),
    )
    script = first, lambda request: calls(("wait", {"pid": request.results[0]})), "Done."
    report = agent.run(*script, host=host, grants=[{"op": ["spawn", "send", "supervise"]}])
    assert report.result == "Done."
    pid, _, echoed, _, silent, seen, _, waited = model.results()
    assert echoed == f"From {pid}.\nHELLO"
    assert "No message came" in silent
    assert """2. send 'agent' {"value": "HELLO"} -> ok""" in seen
    assert "was stopped" in waited
    with libos.Kernel() as kernel:
        assert kernel.show(pid).state == "killed"
    assert agent.replays()
