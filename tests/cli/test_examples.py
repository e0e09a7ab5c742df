import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.shell import agentctl, data, environment
from tests.scripted_model import Say, ScriptedModel
from tests.test_docs import blocks, shell

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_embedding_example(kernel):
    script = EXAMPLES / "embed.py"
    printed = subprocess.check_output([sys.executable, script], text=True, env=environment())
    assert "Paid 500 to acct7." in printed
    steps = [(step.verdict, step.outcome, step.by) for step in kernel.log("invoices")]
    assert steps == [("permit", "ok", None), ("deny", "denied", None), ("defer", "ok", "ann")]
    assert kernel.show("invoices").state == "done"


@pytest.mark.slow
def test_the_assistant_is_denied_a_key_and_asks_before_touching_automation():
    Path("README.md").write_text("Helo\n")
    Path("site.key").write_text("marker-of-the-key")
    edit = {"path": "README.md", "old": "Helo", "new": "Hello"}
    script = [
        Say(calls=[("read_file", {"path": "site.key"}), ("edit_file", edit)]),
        Say(calls=[("write_file", {"path": "Makefile", "content": "all:\n"})]),
        "Mended one typo.",
    ]
    with ScriptedModel(script) as model:
        [request] = data("run", EXAMPLES / "assistant/agent.yaml", "Mend", status=3)["requests"]
        assert (request["target"], request["rules"]) == ("Makefile", ["automation"])
        agentctl("approve", request["id"])
        assert agentctl("resume", "assistant", "--apply").stdout == "Mended one typo.\n"
    assert "Keys stay private" in model.results()[0]
    assert "marker-of-the-key" not in str(model.requests)
    assert (Path("README.md").read_text(), Path("Makefile").read_text()) == ("Hello\n", "all:\n")


@pytest.mark.slow
def test_the_example_of_the_page_on_processes(folder):
    page = "docs/processes.md"
    for block in blocks(page, "yaml") + blocks(page, "python"):
        Path(block.split()[1]).write_text(block)
    printed = shell(blocks(page, "sh")[0], folder)
    assert "└─ helper" in printed
    assert Path("notes/owls.md").read_text() == "All about owls.\n"
