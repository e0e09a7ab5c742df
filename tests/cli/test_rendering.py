import ast
import datetime
import decimal
import unicodedata
import uuid
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import libos
from libos.cli.rendering import exact, harmless, request_text, to_json
from tests.cli.shell import agentctl, data, strict_json

TRICKY = "[red]x[/]\x1b[2J\x1b]0;t\x07\r\x08\x9b\u202e\u2066\u2028"


def acts_on_a_terminal(text):
    kinds = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return [c for c in text if unicodedata.category(c) in kinds and c not in "\n\t\u200c\u200d"]


def shown(target="t", **args):
    return request_text(
        libos.Request("i", "p", "n", 1, "approval", "tool", target, args, [], "", 0)
    )


@given(st.text(st.characters()))
def test_no_text_acts_on_a_terminal_and_an_exact_one_reads_back(text):
    assert not acts_on_a_terminal(harmless(text) + shown(text, **{f"a{text}": text}))
    assert ast.literal_eval(exact(text)) == text


def test_ordinary_text_stays_as_it_is():
    text = "naïve\u00a0日本語 می\u200cروم 👩\u200d💻 [bold]\n\tend"
    assert harmless(text) == text


def test_an_approver_sees_every_character_and_no_forged_line():
    assert "x" * 100_000 in shown(body="x" * 100_000)
    assert r"'a\u200db\ufe0f\U000e0101\u3164'" in shown(to="a\u200db\ufe0f\U000e0101\u3164")
    assert shown(to="ann\n    amount: 1").endswith("to:\n      | ann\n      |     amount: 1")
    assert shown("pay\n    amount: 1").endswith(r"tool 'pay\n    amount: 1'")
    assert shown(**{"a: 1\n    b": 2}).endswith(r"'a: 1\n    b': 2")
    assert hex(10**5000) in shown(amount=10**5000)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (b"\xff", {"base64": "/w=="}),
        (2**70, 2**70),
        pytest.param(10**5000, hex(10**5000), id="too many digits"),
        ([float("nan"), float("-inf"), 0.5, True], ["nan", "-inf", 0.5, True]),
        ({(2, 1), (1, 2)}, [[1, 2], [2, 1]]),
        ({1: 0, None: 0, (1, "a"): 0}, {"1": 0, "null": 0, '[1, "a"]': 0}),
        ({1: "number", "1": "text"}, [[1, "number"], ["1", "text"]]),
        (datetime.datetime(2020, 1, 2, 3), "2020-01-02T03:00:00"),
        (datetime.timedelta(minutes=1.5), 90.0),
        ([decimal.Decimal("1.10"), uuid.UUID(int=0)], ["1.10", str(uuid.UUID(int=0))]),
    ],
)
def test_every_recordable_value_is_json(value, expected):
    assert strict_json(to_json(value)) == expected


@pytest.mark.slow
def test_odd_values_come_through_every_view(agent):
    image = agent("""
        odd = {1: b"\\xff", (2,): {float("nan")}, "big": 10**5000}
        return await proc.call("echo", value=odd)
    """)
    expected = {"1": {"base64": "/w=="}, "[2]": ["nan"], "big": hex(10**5000)}
    assert data("run", image)["result"] == expected
    assert data("log", "payer")["args"] == {"value": expected}
    for name in ("show", "log", "wait"):
        assert "/w==" in agentctl(name, "payer").stdout


@pytest.mark.slow
def test_an_agents_text_stays_text_in_every_view(agent, kernel):
    image = agent("""
        await proc.fs.write(goal.replace("/", ""), goal)
        try:
            await proc.call(goal)
        except libos.Denied:
            await proc.call("pay", to=goal, amount=500)
        if os.path.exists("mended"):
            return goal
        raise ValueError(goal)
    """)
    views = [agentctl("run", image, TRICKY, "--context", f"k={TRICKY}", status=3)]
    views += [agentctl("approvals"), agentctl("approve", kernel.approvals()[0].id, "--by", TRICKY)]
    views += [agentctl("resume", "payer", status=1), agentctl("show", TRICKY, status=2)]
    Path("mended").touch()
    views += [agentctl(name, "payer") for name in ("resume", "show", "log", "diff", "apply")]
    for view in views:
        assert not acts_on_a_terminal(view.stdout + view.stderr), view.args
    assert r"[red]x[/]\x1b[2J" in views[1].stdout
    assert data("show", "payer")["result"] == TRICKY
