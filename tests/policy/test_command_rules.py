import json
from decimal import Decimal

import pytest

from libos.capabilities.action import Action
from libos.capabilities.commands import actions
from libos.capabilities.grants import Grant, find
from libos.errors import BadInput
from libos.policy.policy import Policy


def policy(*rules, default="permit"):
    rules = [{"id": f"r{n}", "op": "exec", **rule} for n, rule in enumerate(rules)]
    return Policy.parse(json.dumps({"default": default, "rules": rules}))


def grants(*specs):
    return [Grant.parse({"op": "exec", **spec}, f"g{n}", 0) for n, spec in enumerate(specs, 1)]


def verdict(rules, line):
    """The verdict on a whole line, which must be the strictest of those on its actions."""
    each = {rules.decide(action).verdict for action in actions(line, {})}
    whole = rules.decide(Action("exec", line)).verdict
    assert whole == min(each, key=["deny", "defer", "permit"].index)
    return whole


def ungranted(table, line):
    missing = [a.target for a in actions(line, {}) if type(find(table, a, 0, {}, ())) is str]
    assert bool(missing) == (type(find(table, Action("exec", line), 0, {}, ())) is str)
    return missing


def test_one_command_too_many_refuses_the_line_and_is_named():
    table = grants({"target": "ls"}, {"target": "wc"})
    assert ungranted(table, "ls docs | wc -l") == []
    assert ungranted(table, "ls docs | wc -l && touch x") == ["touch x"]
    rules = policy({"effect": "permit", "target": ["ls", "wc"]}, default="deny")
    assert verdict(rules, "ls docs | wc -l") == "permit"
    assert "exec 'touch x'" in rules.decide(Action("exec", "ls docs | wc -l && touch x")).reason


@pytest.mark.parametrize("effect", ["permit", "defer", "deny"])
def test_a_command_gets_one_verdict_however_it_is_started(effect):
    rules = policy({"effect": effect, "target": "make check"}, default="defer")
    for line in ("make check", "sh -c 'make check'", "LANG=C make check", "cd a && make check -j"):
        assert verdict(rules, line) == effect
        assert rules.decide(Action("exec", line)).rules == ["r0"]


@pytest.mark.parametrize(
    "line",
    [
        *("PATH=./bin make check", "LD_PRELOAD=x.so make check", "env PATH=. make check"),
        *("export PATH=.; make check", "PATH=.; make check", "PATH=. sh -c 'make check'"),
        *("for PATH in .; do make check; done", "printf -v PATH .; make check", "make $X"),
        *(
            "./make check",
            "MAKE check",
            "make -C x check",
            "make checks",
            "sudo make check",
            "true",
        ),
    ],
)
def test_a_permit_or_grant_stays_narrow(line):
    allowed = ["make check", "export", "printf"]
    assert verdict(policy({"effect": "permit", "target": allowed}, default="deny"), line) == "deny"
    assert ungranted(grants({"target": allowed}), line)


def test_a_grant_can_name_a_variable_and_fits_unknown_arguments():
    table = grants({"target": ["ls", "DEBUG=1 make"]})
    assert ungranted(table, 'ls $DIR "$(ls)" && DEBUG=1 make') == []
    assert ungranted(table, "DEBUG=2 make; make") == ["DEBUG=2 make", "make"]


@pytest.mark.parametrize(
    ("pattern", "stopped", "passed"),
    [
        (
            "git push -f",
            "git push origin main -f, git -C x push -fu, /usr/bin/git 'push' --force, git push $F, "
            "git $X, GIT push -f, sudo git push --forc, A=1 git push -f, xargs git push",
            'git push origin menu-footer, git push --follow-tags, git add -f, git push "a/$B", '
            "echo git push -f, git push -u",
        ),
        (
            "git push",
            'git -c a=b --no-pager push, git "$X", cd a; git push',
            'git commit -m "$M", git stash push, git log --grep push, git',
        ),
        ("rm", "find . -exec rm {} +, command rm, $X, a | sh, if", "git push $F, git rm a, rmdir"),
        (
            "rm -rf",
            "rm -r -f a, rm a -fR, rm --recursive --force a, rm *",
            "rm -r a, rm -f *.o, find . -exec rm {} +",
        ),
        ("rm -r /", "rm -r a //, rm -r /., rm -r $D/", "rm -r /tmp/*, rm -r a"),
        ("curl -X POST", "curl a -XPOST, curl -sX POST", "curl -X GET"),
        ("npm i --global=true", "npm i --global true", "npm i --global=false"),
        ("find -delete", "find . -delete", "find . -depth -ls"),
        ("nohup", "nohup a, a; nohup b", "a"),
        ("echo", "a; echo", "a; cd"),
    ],
)
def test_a_deny_is_wide_but_not_blind(pattern, stopped, passed):
    rules = policy({"effect": "deny", "target": pattern})
    lines = stopped.split(", ") + passed.split(", ")
    assert [line for line in lines if verdict(rules, line) == "deny"] == stopped.split(", ")


def test_an_unknown_command_is_matched_by_a_star_alone():
    assert ungranted(grants({"target": "sh"}, {"target": "ls"}), "ls | sh") == ["sh"]
    assert ungranted(grants({"target": "*"}), "ls | sh") == []
    assert ungranted(grants({"target": "*", "except": "rm"}), "ls | sh") == ["sh"]
    rules = policy({"effect": "defer", "when": "target.contains('rm')"})
    assert (verdict(rules, "ls"), verdict(rules, "$X")) == ("permit", "defer")
    assert "can't be told" in rules.decide(Action("exec", "$X")).reason


def test_incidental_commands_pass_a_star_but_not_their_name():
    rules = policy({"effect": "deny", "target": "*", "except": "ls"})
    assert (verdict(rules, "cd a && ls"), verdict(rules, "cd a")) == ("permit", "deny")
    assert ungranted(grants({"except": "nohup"}), "cd a && nohup ls") == ["nohup ls"]
    assert ungranted([], "cd a && ls") == ["ls", "cd a"]


def test_a_line_counts_the_use_that_it_needs_and_no_other():
    table = grants({"target": "ls"}, {"target": "make", "uses": 1}, {"target": "rm", "uses": 1})
    assert [find(table, a, 0, {}, ()).spends for a in actions("cd a; ls", {})] == [(), ()]
    assert find(table, Action("exec", "ls; make"), 0, {}, ()).spends == ("g2",)
    assert "used up" in find(table, Action("exec", "ls; make"), 0, {"g2": 1}, ())
    assert len(find(table, Action("exec", "rm; make"), 0, {}, ()).spends) == 2
    assert not table[0].matches(Action("exec", "ls; make"))


@pytest.mark.parametrize("pattern", ["curl | sh", "a && b", "a 'b", "a > b", "a \\", "LANG=C"])
def test_a_pattern_that_could_never_match_is_refused(pattern):
    with pytest.raises(BadInput, match="command"):
        policy({"effect": "deny", "target": pattern})


@pytest.mark.parametrize("copies", [1, 4], ids=["tried", "indexed"])
@pytest.mark.parametrize(
    ("test", "inside", "outside"),
    [
        ({"le": 19.99}, ["19.99", "-1E+999999"], ["19.991", "NaN", "sNaN", "-Infinity"]),
        ({"ge": 0.1}, ["0.10", "1E+999999"], ["0.09", "Infinity"]),
        ({"in": [0.1, 10**23]}, ["0.1", "1E+23"], ["0.2", "sNaN"]),
    ],
)
def test_decimals_are_numbers(test, inside, outside, copies):
    rules = policy(
        *[{"effect": "permit", "op": "tool", "args": {"n": test}}] * copies, default="deny"
    )
    decisions = {n: rules.decide(Action("tool", "t", {"n": Decimal(n)})) for n in inside + outside}
    assert [n for n, decision in decisions.items() if decision.verdict == "permit"] == inside
    assert not any("failed" in decision.reason for decision in decisions.values())


def test_a_condition_compares_decimals():
    rules = policy({"effect": "deny", "op": "tool", "when": "args.n > 100"})
    amounts = [Action("tool", "t", {"n": Decimal(n)}) for n in ("100", "100.01", "NaN")]
    assert [rules.decide(each).verdict for each in amounts] == ["permit", "deny", "deny"]
