import pytest

from tests.cli.shell import agentctl, data
from tests.test_docs import blocks, shell

pytestmark = pytest.mark.slow


def test_the_manual_runs(folder, capsys):
    exec(blocks("docs/memory.md", "python")[0], {})
    assert capsys.readouterr().out.endswith("value.done: 'yes' is not of type 'boolean'.\n[2, 1]\n")
    printed = shell(blocks("docs/memory.md", "sh")[0], folder)
    assert (printed.count("tasks/1 "), printed.count("Water the plants")) == (4, 2)


def test_private_objects_are_shown_by_pid_and_stay_text(kernel):
    with kernel.attach("keeper") as proc:
        for key in "ab":
            proc.sync(proc.memory.put(key, "red \x1b[2J"))
    assert agentctl("memory", "get", "a", "--pid", "keeper").stdout == "red \\x1b[2J\n"
    assert "name the process" in agentctl("memory", "get", "a", status=2).stderr
    page = data("memory", "search", "red", "--pid", "keeper", "--limit", 1)
    assert ([it["key"] for it in page["entries"]], page["next"]) == (["b"], "1:b")
