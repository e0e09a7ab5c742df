import os

import pytest

import libos
from tests.scripted_model import ScriptedModel

QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "OTEL_SDK_DISABLED": "true",
    "ENABLE_INSTRUMENTATION": "false",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
os.environ.update(QUIET)

POLICY = """
default: permit
rules:
  - {id: big, effect: defer, op: tool, target: pay, args: {amount: {gt: 100}}}
  - {id: closed, effect: deny, op: tool, target: pay, args: {to: {eq: old}}, reason: It is closed.}
"""


@pytest.fixture(autouse=True)
def quiet(home, monkeypatch):
    """`home` removes every OPENAI_ variable, and so the one that switches tracing off."""
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def governing(home):
    """A kernel whose policy defers large payments, and denies those to a closed account."""
    with libos.Kernel(libos.Policy.parse(POLICY), home) as kernel:
        yield kernel


@pytest.fixture
def model():
    with ScriptedModel(key="sk-test") as scripted:
        yield scripted


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(to: str, amount: int = 1000) -> str:
        """Pay an account."""
        paid.append((to, amount))
        return f"paid {amount}"

    return pay


@pytest.fixture
def goals(governing):
    """Gives all that is on record as the user's own words."""

    def read(journal, state):
        records = (state.records.read(at) for at, _ in journal.chain(state.pid))
        return [said for leaf, said in records if leaf["kind"] == "goal"]

    return lambda: governing._read(governing.ps(all=True)[0].pid, read)
