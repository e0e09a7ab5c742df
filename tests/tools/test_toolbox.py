import json

import pytest

from libos import limits
from tests.scripted_model import Say

FILES = [{"op": ["fs.read", "fs.write"], "target": "**"}]


def test_the_tools_offered_follow_from_the_grants(agent, model):
    host = '''
        def pay(to: str, amount: int) -> str:
            """Send money."""
        def wipe() -> None: ...
    '''
    grants = [{"op": "fs.read", "target": ["docs/**", "*.md"]}, {"op": "tool", "target": "pay"}]
    assert agent.run("Done.", grants=grants, host=host, tools=["pay", "wipe"]).state == "done"
    tools = model.requests[0].tools
    assert set(tools) == {"pay", "read_file", "list_files", "search_files"}
    assert tools["pay"]["description"] == "Send money."
    assert tools["read_file"]["description"].endswith("Granted paths: docs/**, *.md")


def test_editing_and_moving_are_not_offered_to_a_process_that_cannot_read(agent, model):
    agent.run("Done.", grants=[{"op": "fs.write", "target": "out/**", "except": "out/keep"}])
    tools = model.requests[0].tools
    assert set(tools) == {"write_file", "delete_file"}
    assert tools["write_file"]["description"].endswith("Granted paths: out/** except out/keep")


def test_a_tool_that_was_not_offered_does_not_run(agent, model):
    call = ("write_file", {"path": "a", "content": ""})
    report = agent.run(Say(calls=[call]), "Done.", grants=[{"op": "ask"}])
    assert model.results() == ["Invalid call: There is no tool 'write_file'. Your tools: ask_user."]
    assert not report.changed


def test_a_host_tool_replaces_a_built_in_one_of_its_name(agent, model):
    host = "def read_file(name: str) -> str: return f'hosted {name}'"
    script = Say(calls=[("read_file", {"name": "a"})]), "Done."
    agent.run(*script, grants=[*FILES, {"op": "tool"}], host=host, tools=["read_file"])
    assert model.results() == ["hosted a"]


def test_a_host_tool_whose_name_the_api_refuses_is_offered_under_another(agent, model):
    host = "def caf\u00e9(): return 'accent'\ndef caf_(): return 'plain'"
    script = Say(calls=[("caf__2", {}), ("caf_", {})]), "Done."
    agent.run(*script, host=host, tools=["caf\u00e9", "caf_"])
    assert model.results() == ["accent", "plain"]


def test_each_file_tool_does_its_job_on_the_branch(agent, model):
    (agent.workspace / "old.txt").write_text("one\ntwo\n")
    calls = [
        ("write_file", {"path": "d/new.txt", "content": "alpha\n"}),
        ("edit_file", {"path": "d/new.txt", "old": "alpha", "new": "beta"}),
        ("move_file", {"source": "d/new.txt", "destination": "d/moved.txt"}),
        ("read_file", {"path": "old.txt"}),
        ("delete_file", {"path": "old.txt"}),
        ("list_files", {}),
        ("search_files", {"pattern": "bet."}),
        ("search_files", {"pattern": "two"}),
    ]
    agent.run(Say(calls=calls), "Done.", grants=FILES)
    assert model.results() == [
        "Wrote d/new.txt.",
        "Edited d/new.txt.",
        "Moved d/new.txt to d/moved.txt.",
        "one\ntwo\n",
        "Deleted old.txt.",
        "d/",
        "d/moved.txt:1: beta",
        "No matches.",
    ]
    assert [path.name for path in agent.workspace.iterdir()] == ["old.txt"]
    assert agent.replays()


def test_a_long_file_is_read_in_pieces_that_join_up(agent, model):
    text = "".join(f"{n:099}\n" for n in range(700))
    (agent.workspace / "long").write_text(text)
    (agent.workspace / "wide").write_text("x" * 60_000 + "\nnext")
    reads = [{}, {"offset": 499}, {"offset": 3, "limit": 1}, {"offset": 701}, {"path": "wide"}]
    calls = [("read_file", {"path": "long", **read}) for read in reads]
    agent.run(Say(calls=calls), "Done.", grants=FILES)
    first, rest, third, beyond, wide = model.results()
    head, note = first.split("[")
    assert note == "Cut after line 498 of 700. Read on with offset=499.]"
    assert head + rest == text
    assert third.startswith(f"{2:099}\n[Cut after line 3 ")
    assert "only 700 lines" in beyond
    assert len(wide) <= limits.TOOL_RESULT_CHARS
    assert wide.endswith("of 60001 characters.]\n[Cut after line 1 of 2. Read on with offset=2.]")


def test_every_mistake_goes_back_to_the_model_with_its_reason(agent, model):
    (agent.workspace / "binary").write_bytes(b"\xff")
    host = """
        def pay(amount: int): raise RuntimeError("the bank is closed")
    """
    mistakes = [
        ("read_file", '{"path": ', "must be one JSON object"),
        ("read_file", "[" * 100_000, "must be one JSON object"),
        ("read_file", '"a"', "must be one JSON object"),
        ("read_file", {"file": "a"}, "path: Field required; file: Extra inputs"),
        ("read_file", {"path": "a", "offset": 0}, "offset: Input should be greater"),
        ("read_file", {"path": "absent"}, "FileNotFoundError"),
        ("read_file", {"path": "binary"}, "not UTF-8"),
        ("read_file", {"path": "../agent.yaml"}, "Denied: "),
        ("read_file", {"path": "a\0"}, ": "),
        ("search_files", {"pattern": "("}, "Error: "),
        ("edit_file", {"path": "binary", "old": "x", "new": "y"}, "does not hold the text"),
        ("write_file", {"path": "a", "content": "\ud800"}, "nicode"),
        ("pay", {"amount": "lots"}, "Invalid call: "),
        ("pay", {"amount": 1, "name": 2, "self": 3}, "Invalid call: "),
        ("pay", {"amount": 1}, "the bank is closed"),
        ("no.such tool", {}, "There is no tool"),
    ]
    script = Say(calls=[mistake[:2] for mistake in mistakes]), "Sorry."
    report = agent.run(*script, grants=[*FILES, {"op": "tool"}], host=host, tools=["pay"])
    assert (report.error, report.result) == (None, "Sorry.")
    for (*_, reason), result in zip(mistakes, model.results(), strict=True):
        assert reason in result
        assert result.startswith(("Invalid call: ", "Denied: ", "Error: "))
    assert agent.replays()


def test_a_typed_result_is_shown_as_json(agent, model):
    host = """
        import pydantic
        class Receipt(pydantic.BaseModel):
            tags: set[str]
        def pay() -> Receipt: return Receipt(tags={"b", "a"})
    """
    agent.run(Say(calls=[("pay", {})]), "Done.", host=host, tools=["pay"])
    assert json.loads(model.results()[0]) == {"tags": ["a", "b"]}
    assert agent.replays()


@pytest.mark.slow
def test_code_chains_tools_and_its_failures_go_back_to_the_model(agent, model):
    (agent.workspace / "n").write_text("21")
    calls = [
        {"code": "import libos\nprint(libos.call('double', n=int(libos.fs.read('n'))))"},
        {"code": "print('x' * 100_000); 1 / 0"},
        {"code": "while True: pass", "timeout": 0.1},
    ]
    script = Say(calls=[("run_python", call) for call in calls]), "Done."
    grants = [*FILES, {"op": ["code", "tool"]}]
    host = "def double(n: int) -> int: return 2 * n"
    assert agent.run(*script, grants=grants, host=host, tools=["double"]).result == "Done."
    chained, failed, slow = model.results()
    assert "libos.call" in model.requests[0].tools["run_python"]["description"]
    assert chained == "42\n"
    assert "ZeroDivisionError" in failed
    assert slow.startswith("Error: ")
    assert agent.replays()
