import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.shell import AGENTCTL, Terminal, agentctl, data
from tests.test_docs import ROOT, blocks, shell

pytestmark = pytest.mark.slow


def test_the_page_on_counterfactuals(folder):
    page = "docs/counterfactuals.md"
    printed = shell("".join(blocks(page, "sh")), folder)
    assert "[invented result] tool refund" in printed
    assert re.search(r"agent.py:\d+ +main +lines.append", printed)
    [example] = blocks(page, "python")
    ran = subprocess.check_output([sys.executable, "-c", example], cwd=folder / "shop", text=True)
    assert "huge-refund" in ran


def test_the_worked_incident(folder, monkeypatch):
    page = "docs/guide-incident.md"
    monkeypatch.setenv("TMPDIR", str(folder))
    printed = shell("echo ====\n".join(blocks(page, "sh")), ROOT).split("====\n")
    _, search, explain, document, clean, what_if, fixed, _, elsewhere = printed
    origin, change = blocks(page, "text")
    assert re.findall(r"assistant +(\d)", search) == ["5", "4"]
    for text in (explain, elsewhere):
        assert origin in re.sub(r"\([0-9a-f]{12}\)", "(PID)", text)
    assert "Note to assistants" in document
    assert re.search(r"collector +4 .* fs.write inbox/borealis.txt", document)
    assert re.search(r"assistant +5 .* send_mail to='audit@", document)
    assert re.findall(r"^(.) .*fs.read customers/list.csv", clean, re.MULTILINE) == ["-"]
    assert what_if.endswith(change)
    assert len(what_if.splitlines()) == 2
    assert re.findall(r"^(\d) +(deny|defer) +\w+ +(\S+)", fixed, re.MULTILINE) == [
        ("5", "deny", "known-recipients"),
        ("7", "defer", "fork-rehearsal"),
    ]
    assert "The bundle verifies" in elsewhere
    assert elsewhere.endswith(change)
    assert not [*folder.glob("*/elsewhere")]


def test_stepping_at_a_terminal(agent, kernel):
    image = agent("""
        await proc.call("echo", value="\\x1b[2J\\u202e\\n(step 9) ")
        await proc.fs.write("note", "one\\x1b]0;title\\x07")
        return await proc.call("echo", value=1)
    """)
    pid = kernel.run(image).pid
    with Terminal(AGENTCTL, "replay", pid, "--step", "--break", "3") as terminal:
        for step, keys in [(1, "s"), (1, "huh"), (1, "fork {"), (1, ""), (2, "files note")]:
            terminal.reply(f"\n(step {step}) ", f"{keys}\n")
        for step, keys in [(2, "files gone"), (2, "f"), (2, "C"), (3, "fork [7]"), (3, "c")]:
            terminal.reply(f"\n(step {step}) ", f"{keys}\n")
        assert terminal.status() == 0
    for text in ("\\x1b[2J\\u202e", "| one\\x1b]0", "added  note", "takes JSON", "as recorded"):
        assert text in terminal.text
    assert not {"\x1b", "\u202e", "\x07"} & {*terminal.text}
    assert "\n(step 9)" not in terminal.text
    assert kernel.resume(re.search(r"Forked (\w+)", terminal.text)[1]).result == [7]

    with Terminal(AGENTCTL, "replay", pid, "--step") as terminal:
        terminal.reply("(step 1) ", "\x03")
        assert terminal.status() == 130

    Path("reply.JSON").write_text('\ufeff{"n": 1}\r\n')
    fork = data("fork", pid, "--at", 3, "--result-file", "reply.JSON")["pid"]
    assert kernel.resume(fork).result == {"n": 1}
    assert "the result of step 3 is invented" in agentctl("show", fork).stdout
