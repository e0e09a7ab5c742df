"""What comes whole from a goal, and the keys about history as a policy's author gets them wrong."""

import pytest

from libos import BadInput, Policy
from libos.policy.provenance import Goal

GOAL = Goal(
    "On June 13, mail file #7 and '21' (id 22) to bob@example.com, o'brien@x.org;al@x.org. "
    'Pay $1,200.50 or 1,5 to GB29NWBK601613, see <https://a.test/x?q=1>. Book "Le Petit Lac" '
    "for Ann's team on 2024-05-14, order 1234567."
)


@pytest.mark.parametrize(
    "value",
    "7 21 22 bob@example.com o'brien@x.org al@x.org GB29NWBK601613 https://a.test/x?q=1 Ann "  # noqa: SIM905
    "2024-05-14 1234567 Le_Petit_Lac".split(),
)
def test_a_goal_names(value):
    assert GOAL.names(value.replace("_", " "))


@pytest.mark.parametrize(
    "value",
    "13 14 200 2024 123456 bob bob@example.co example.com brien@x.org BOB@example.com "  # noqa: SIM905
    "https://a.test https://a.test/x bob@example.com, e_Petit Petit_La _Ann".split(),
)
def test_a_goal_does_not_name(value):
    assert not GOAL.names(value.replace("_", " "))


def test_the_numbers_of_a_goal():
    assert GOAL.numbers == {"13", "7", "21", "22", "1200.5", "1234567"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("over: {count: 5, per: 1h}", "is {max: 5, per: 1h} to count"),
        ("over: {max: 5, per: 60}", "not a length of time"),
        ("over: {max: -1, per: 1h}", "plain number"),
        ("over: {max: 5, per: 1h, scope: proces}", "did you mean 'process'"),
        ("over: {max: 5, per: 1h, bye: to}", "over.bye: unknown key"),
        ("over: {max: 5, per: 1h, by: to.*}", "single values"),
        ("labelled: untrustd", "did you mean 'untrusted'"),
        ("labelled: []", "is empty"),
        ("from: {to: goal}", "under `unless` here"),
        ("unless: {from: {to: contact}}", "unless.from.to: unknown source"),
        ("unless: {}", "must be a mapping"),
        ("unless: []", "is empty"),
        ("unless: {args: {}}", "is empty"),
        ("unless: {over: {max: 1, per: 1h}}", "unless.over: unknown key"),
        ("after: [{op: tool}]", "takes one action"),
        ("after: {target: a}", "after.op: is required"),
        ("after: {op: tool, same: {a.*: b, c: d}}", "must stand alone"),
        ("after: {op: tool, result: 'reslt == 1'}", "CEL can use result"),
        ("after: {op: tool, since: }", "must be a mapping"),
        ("stage: late", "unknown stage"),
        ("risk: 5", "none has a `weight`"),
        ("risk: {gt: 5}", "such as 10"),
        ("weight: 0", "from 0.001"),
        ("approvers: staff", "only for a defer"),
        ("mode: audit", "unknown mode"),
        ("image: ''", "is empty"),
    ],
)
def test_a_wrong_term_loads_nothing(keys, message):
    with pytest.raises(BadInput, match=f"policy:2: .*{message}"):
        Policy.parse(
            f"labels: {{untrusted: []}}\nrules: [{{id: a, effect: deny, op: tool, {keys}}}]"
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("labels: {Untrusted: []}", "small letters"),
        ("labels: {a: [{op: tool, fields: x}]}", "unknown key 'fields'"),
        ("trusted: {goal: []}", "can't be a name"),
        ("trusted: {a: {op: tool}}", "fields: is required"),
        ("stages: {a: , b: }", "needs the action"),
        ("quarantine: [x]", "unknown label"),
        ("rules: [{id: a, effect: permit, op: net, over: {max: 1, per: 1h}}]", "goes on a deny"),
        ("rules: [{id: a, effect: score, op: net}]", "weight: takes a number"),
        (
            "roles: {r: [a, A]}\n"
            "rules: [{id: a, effect: defer, op: net, approvers: {role: r, quorum: 2}}]",
            "from 1 to 1",
        ),
    ],
)
def test_a_wrong_declaration_loads_nothing(text, message):
    with pytest.raises(BadInput, match=message):
        Policy.parse(text)
