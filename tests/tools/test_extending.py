import json

import pytest

from tests.needs import needs_bubblewrap
from tests.scripted_model import Say

pytestmark = pytest.mark.slow


def call(tool, /, **args):
    return Say(calls=[(tool, args)])


def test_a_model_mends_its_tool_and_then_calls_it(agent, model):
    tool = {"name": "double", "description": "Twice n.", "parameters": {"type": "object"}}
    tool["tests"] = [{"args": {"n": 3}, "result": 6}]
    report = agent.run(
        call("register_tool", source="def double(n): return n * n", **tool),
        call("register_tool", source="def double(n): return n + n", **tool),
        call("double", n=21),
        "Done.",
        grants=[{"op": ["register", "code", "tool"]}],
    )
    failed, registered, result = model.results()
    assert "test 1" in failed
    assert (registered, result, report.result) == ("Registered double.", "42", "Done.")
    offered = ["Twice n." in json.dumps(request.body["tools"]) for request in model.requests]
    assert offered == [False, False, True, True]
    assert agent.replays()


def test_a_model_registers_an_image_and_runs_javascript(agent, model):
    agent.run(
        call("register_image", name="lister", image={"command": "ls"}),
        call("run_javascript", code="console.log(6 * 7)"),
        "Done.",
        grants=[{"op": ["register", "spawn"]}, {"op": "code", "target": "javascript"}],
    )
    assert model.results() == ["Registered lister.", "42\n"]


@pytest.fixture
def skill(agent):
    folder = agent.folder / "skills" / "greeting"
    (folder / "scripts").mkdir(parents=True)
    files = {
        "SKILL.md": "---\nname: greeting\ndescription: Greets people.\n---\nAlways be brief.",
        "word.txt": "Hello",
        "scripts/a.py": "import libos, sys\nif __name__ == '__main__':\n"
        "    print(libos.read_skill('greeting', 'word.txt'), sys.argv[1])\n"
        "    libos.fs.write('x', '')",
        "scripts/a.js": "#!/usr/bin/env node\nconsole.log(scriptArgs[1])",
        "scripts/a.sh": f'echo "$1"; test -e {folder} || echo confined',
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def test_a_skill_is_loaded_on_demand_and_its_scripts_run_under_the_grants(agent, model, skill):
    scripts = [
        call("run_skill_script", name="greeting", script=f"scripts/a.{kind}", args=["Ada"])
        for kind in ("py", "js", "sh")
    ]
    load = call("load_skill", name="greeting")
    agent.run(load, *scripts, "Done.", grants=[{"op": "code"}], skills=["skills"])
    first = json.dumps(model.requests[0].body)
    assert "greeting: Greets people." in first
    assert "Always be brief." not in first
    loaded, python, javascript, shell = model.results()
    assert "Always be brief." in loaded
    assert "scripts/a.py" in loaded
    assert python.endswith("Hello Ada\n")
    assert "No grant" in python
    assert javascript == "Ada\n"
    assert shell.startswith("Denied: No grant allows this exec")
    (skill / "SKILL.md").write_text("Gone.")
    assert agent.replays()


@needs_bubblewrap
def test_a_shell_script_runs_in_the_container(agent, model, skill):
    script = call("run_skill_script", name="greeting", script="scripts/a.sh", args=["$(id) x"])
    agent.run(script, "Done.", grants=[{"op": "exec", "target": "*"}], skills=["skills"])
    assert model.results() == ["$(id) x\nconfined\n"]
