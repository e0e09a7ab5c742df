"""`policy test`, the kernel, what-if and `explain` agree, and the advice of `explain` is true."""

import copy
from collections import Counter
from pathlib import Path
from random import Random

import pytest

import libos
from libos.policy.tools.spelling import flow
from tests.policy.tools.sequences import Real, case_text, random_policy, random_steps

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def played(policy, steps):
    from libos.policy.tools.cases import read_cases
    from libos.policy.tools.outcomes import Play

    Path("cases.yaml").write_text(case_text(steps))
    [case] = read_cases(Path("cases.yaml"), policy)
    play = Play(policy, case.at)
    for step in case.steps[:-1]:
        play.take(step)
    return [(verdict, rules) for verdict, rules, _ in play.decisions]


@pytest.mark.parametrize("seed", range(16))
async def test_a_sequence_gets_the_kernels_verdicts(seed, home):
    from libos.kernel.hindsight import explain_step

    random = Random(seed)
    policy, steps = libos.Policy.parse(flow(random_policy(random))), random_steps(random, 24)
    expected = played(policy, steps)
    assert len({verdict for verdict, _ in expected}) > 1

    real = Real(policy, home)
    async with real.kernel as kernel:
        made = await real.play(steps)
        logged = [kernel.log(pid, [step])[0] for pid, step in made]
        assert [(it.verdict, it.rules) for it in logged] == expected
        assert kernel.what_if(None, policy) == []
        same = libos.Policy.parse(f"{policy.text}\n# but another file")
        for other in (None, same):
            told = [explain_step(kernel, *step, other) for step in made]
            assert [(it.verdict, it.rules) for it in told] == expected
            assert all({f.rule for f in it.decided} == {*it.rules} for it in told)

    # What-if takes it that whatever would newly be asked about is approved.
    expected = played(policy, [it | {"approved": True} if "op" in it else it for it in steps])
    free = Real(libos.Policy.permissive(), home.with_name("free"))
    async with free.kernel as kernel:
        made = await free.play(steps)
        changed = {(it.pid, it.step): it.now for it in kernel.what_if(None, policy)}
        assert [changed.get(step, "permit") for step in made] == [it[0] for it in expected]


def follow(change, data, before, last):
    """Does as it is told, to the policy's file and to the sequence."""
    data, by = copy.deepcopy(data), {"by": last["by"]}
    for edit in change.get("policy", ()):
        if "add" in edit:
            data["rules"].append(edit["add"])
        elif "disable" in edit:
            data.setdefault("disable", []).append(edit["disable"])
        else:
            [rule] = [rule for rule in data["rules"] if rule["id"] == edit["rule"]]
            rule.setdefault("except", []).append(edit["except"])
    between = [{key: change[key], **by} for key in ("release", "goal") if key in change]
    between += [{"wait": change["wait"]}] if "wait" in change else []
    between += [change["first"] | by] if "first" in change else []
    last = last | {"args": last.get("args", {}) | change.get("args", {})}
    return data, [*before, *between], last


def test_advice_that_is_followed_gets_a_permit():
    from libos.policy.tools.cases import read_cases
    from libos.policy.tools.explanation import explain
    from libos.policy.tools.moments import Moment, made_up
    from libos.policy.tools.outcomes import Play

    def after(policy, steps, last):
        Path("cases.yaml").write_text(case_text(steps))
        [case] = read_cases(Path("cases.yaml"), policy)
        play = Play(policy, case.at)
        for step in case.steps[:-1]:
            play.take(step)
        actions = made_up(last["op"], last["target"], last.get("args", {}))
        return Moment(actions, play._now, play._trial.situation(play._subjects[last["by"]]))

    kinds = Counter()
    for seed in range(150):
        random = Random(seed)
        data = random_policy(random)
        policy, (*steps, last) = libos.Policy.parse(flow(data)), random_steps(random, 7)
        found = explain(policy, after(policy, steps, last)) if "op" in last else None
        assert not found or bool(found.remedies) == (found.verdict != "permit")
        for remedy in found.remedies if found else ():
            [kind] = remedy.change
            edited, more, again = follow(remedy.change, data, steps, last)
            edited = libos.Policy.parse(flow(edited))
            # An edit is for this situation, and could have changed the way to it.
            if kind in ("stage", "context") or (
                kind == "policy" and played(edited, steps) != played(policy, steps)
            ):
                continue
            assert after(edited, more, again).decide(edited).verdict == "permit", (seed, remedy)
            kinds[kind] += 1
    assert kinds.keys() >= {"policy", "args", "wait", "goal", "first", "release"}, kinds
