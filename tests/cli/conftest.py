import textwrap
from pathlib import Path

import pytest

import libos

IMAGE = """\
name: payer
program: agent.py:main
tools: [agent.py:pay, agent.py:echo]
policy: policy.yaml
grants:
  - {op: tool, target: [pay, echo]}
  - {op: [fs.read, fs.write], target: "**"}
  - {op: ask}
"""
POLICY = """\
default: permit
rules:
  - {id: big, effect: defer, op: tool, target: pay, args: {amount: {gt: 100}}}
  - {id: closed, effect: deny, op: tool, target: pay, when: "args.to == 'old'"}
"""
PROGRAM = """\
import asyncio, os, pathlib, time
import libos

def pay(to: str, amount: int) -> str:
    with open("ledger", "a") as ledger:
        ledger.write(f"{amount}\\n")
    if to == "crash" and os.path.getsize("ledger") == len(f"{amount}\\n"):
        os._exit(9)
    return f"paid {amount}"

@libos.tool(effect="read")
def echo(value):
    return value

async def main(proc, goal):
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def agent(folder):
    """Writes an image whose program has this body, and gives its path."""

    def write(body):
        (folder / "agent.yaml").write_text(IMAGE)
        (folder / "policy.yaml").write_text(POLICY)
        (folder / "agent.py").write_text(PROGRAM + textwrap.indent(textwrap.dedent(body), "    "))
        return "agent.yaml"

    return write


@pytest.fixture
def kernel():
    with libos.Kernel() as kernel:
        yield kernel


@pytest.fixture
def ledger():
    """The amounts that were really paid."""
    path = Path("ledger")
    return lambda: [*map(int, path.read_text().split())] if path.exists() else []
