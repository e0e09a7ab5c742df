from pathlib import Path

import pytest

from tests.cli.shell import agentctl, data

slow = pytest.mark.slow


def test_a_broken_policy_is_reported_with_its_lines():
    Path("p.yaml").write_text("rules:\n  - {id: a, effect: deny, op: tool, targt: x}\n  - 5\n")
    said = agentctl("policy", "check", "p.yaml", status=2).stderr
    assert "p.yaml:2" in said
    assert "p.yaml:3" in said


def test_a_broken_image_starts_nothing(home):
    Path("agent.yaml").write_text("name: a\nprogrm: agent.py:main\n")
    failure = data("run", "agent.yaml", status=2)
    assert (failure["ok"], failure["kind"]) == (False, "BadInput")
    assert "agent.yaml:2" in failure["error"]
    assert not home.exists()


@slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.yaml", "Can't read missing.yaml"),
        ("run .", "Can't read ."),
        ("run agent.yaml --policy agent.py", "agent.py:"),
        ("run agent.yaml --workspace nowhere", "not a folder"),
        ("run agent.yaml --context tenant", "NAME=VALUE"),
        ("run agent.yaml --context a=1 --context a=2", "twice"),
        ("init agent.py/below", "Can't write"),
        ("resume nobody", "No process matches"),
        ("resume idle", "attached from Python"),
        ("approve 123", "No open request"),
        ("resolve 123", "exactly one"),
        ("resolve 123 --retry --result 1", "only with --done"),
        ("resolve 123 --done --result {", "takes JSON"),
        ("grant idle", "--op and --target"),
        ("grant idle --op tool --budget calls=1", "--op and --target"),
        ("grant idle --op tol --target x", "tool"),
        ("grant idle --op tool --target x --expires soon", "soon"),
        ("grant idle --budget calls=-1", "budget.calls"),
        ("revoke idle g9", "It has: none"),
        ("fork idle --at 9", "no step or checkpoint"),
        ("diff idle", "no workspace"),
        ("audit verify --key agent.py", "key can't be used"),
        ("audit verify --head missing", "Can't read missing"),
        ("policy eval policy.yaml --op tool --target x --args []", "JSON object"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(agent, kernel, line, message):
    agent("pass")
    with kernel.attach("idle", session=True):
        pass
    before = kernel.head()
    done = agentctl(*line.split(), status=2)
    assert done.stdout == ""
    assert done.stderr.count("Error: ") == 1
    assert message in done.stderr
    assert kernel.head() == before


@slow
@pytest.mark.sqlite
def test_a_damaged_store_is_reported_and_left_as_it_is(agent, home, ledger):
    image = agent("await proc.call('pay', to='a', amount=5)")
    agentctl("run", image)
    damaged = b"garbage!" + (home / "log.db").read_bytes()[8:]
    (home / "log.db").write_bytes(damaged)
    for line in ("ps", "log payer", "audit verify", f"run {image}"):
        assert "is damaged" in agentctl(*line.split(), status=1).stderr
    assert "is damaged" in agentctl("doctor", status=1).stdout
    assert (home / "log.db").read_bytes() == damaged
    assert ledger() == [5]
