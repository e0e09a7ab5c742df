import pytest

import libos
from tests.scripted_model import ScriptedModel

POLICY = """
default: permit
rules:
  - {id: big, effect: defer, op: tool, target: pay, args: {amount: {gt: 100}}}
  - {id: closed, effect: deny, op: tool, target: pay, args: {to: {eq: old}}, reason: It is closed.}
"""


@pytest.fixture
def governing(home):
    """A kernel whose policy defers large payments, and denies those to a closed account."""
    with libos.Kernel(libos.Policy.parse(POLICY), home) as kernel:
        yield kernel


@pytest.fixture
def no_certificates(monkeypatch):
    """Each new client would spend 25 ms loading them, and the scripted server has no TLS."""
    monkeypatch.setattr("ssl.SSLContext.load_verify_locations", lambda *_: None)


@pytest.fixture
def model(no_certificates):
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


@pytest.fixture
def results(governing):
    """Gives the results of tools, as rules see them."""
    return lambda: [
        step.result for step in governing.log(governing.ps(all=True)[0].pid) if step.op == "tool"
    ]
