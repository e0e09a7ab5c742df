"""The search for steps that a new policy treats more kindly. Each guess is decided under both."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from random import Random
from typing import Any, NamedTuple

from libos import limits
from libos.capabilities.action import Action
from libos.capabilities.arguments import MISSING, reach, texts
from libos.policy.rules import ANYONE
from libos.policy.situation import Actor
from libos.policy.terms import steps_of
from libos.policy.tools import specimens
from libos.policy.tools.asking import laxer
from libos.policy.tools.covering import Piece, Shelf, apart, pieces
from libos.policy.tools.moments import USUAL
from libos.policy.tools.parts import Outline, Part, rests_on, same_of, tests_of
from libos.policy.tools.pools import Pools, targets_of
from libos.policy.tools.specimens import put
from libos.policy.trial import Trial, parts_of
from libos.policy.verdicts import STRICTNESS


class Step(NamedTuple):
    op: str
    target: str
    args: dict[str, Any]
    result: Any = None
    times: int = 1
    wait: int = 0  # milliseconds before it
    elsewhere: bool = False  # in another tree of processes


class Witness(NamedTuple):
    """One run. Where a step is deferred, a person approves it."""

    steps: list[Step]
    context: dict[str, Any]
    image: str
    goal: str
    verdict: str = ""  # of the old policy, on the last step
    rules: Sequence[str] = ()  # that decided it, under either
    was: str = ""
    now: str = ""


class Search:
    def __init__(self, old: Outline, new: Outline) -> None:
        self._sides, self._effort = (old, new), limits.DIFF_STEPS
        self._random, self._start = Random(0), int(time.time() * 1000)
        self._shelf: Shelf | None = None

    def find(self, gaps: Sequence[Piece], label: str = "") -> Witness | None:
        """A run whose last step is in a gap, and has a laxer verdict or else loses this label."""
        if self._effort <= 0:
            return None
        self._shelf = self._shelf or Shelf(part for side in self._sides for part in side.rules)
        streams = [self._guesses(piece, self._shelf) for piece in gaps[: limits.DIFF_NEIGHBOURS]]
        found, left = None, limits.DIFF_GUESSES
        for gap, guesses in cycle(zip(gaps, streams, strict=False)):
            if (guess := next(guesses, None)) and (run := self._run(guess, label)):
                if gap.part.name in run.rules or not gap.part.rule:
                    return self._trimmed(run, label, gap)
                # It is owed to another rule. Look a little longer for one that this rule decides.
                found, left = found or (run, label, gap), min(left, limits.DIFF_GUESSES // 5)
            if (left := left - 1) <= 0:
                break
        return self._trimmed(*found) if found else None

    def _run(self, run: Witness, label: str) -> Witness | None:
        trials = [Trial(side.policy) for side in self._sides]
        actors = [Actor(it, it, (run.image,) * bool(run.image), run.context) for it in "ab"]
        subjects = [[trial.start(actor, run.goal) for actor in actors] for trial in trials]
        now, number = self._start, 0
        done: list[Step] = []
        for at, step in enumerate(run.steps):
            now += step.wait
            actions = parts_of(Action(step.op, step.target, step.args))
            both = [(it, own[step.elsewhere]) for it, own in zip(trials, subjects, strict=True)]
            for turn in range(1, step.times + 1):
                self._effort, number = self._effort - 1, number + 1
                old, new = (trial.judge(who, actions, now) for trial, who in both)
                if self._effort < 0 or (new.verdict == "deny" != old.verdict):
                    return None  # the two histories would part
                for trial, who in both if new.verdict != "deny" else ():
                    trial.admit(
                        who, number, actions, now, step.target if step.op == "exec" else None
                    )
                    trial.end(who, number, step.result)
                change = None
                if label:
                    if label in both[0][1].labels - both[1][1].labels:
                        change = f"gives the label {label}", "does not"
                elif STRICTNESS.index(new.verdict) < STRICTNESS.index(old.verdict):
                    change = old.verdict, new.verdict
                elif old.verdict == new.verdict == "defer":
                    rules = (
                        map(it.policy.rule, d.rules)
                        for it, d in zip(trials, (old, new), strict=True)
                    )
                    change = laxer(*([r.approval for r in each if r] or [ANYONE] for each in rules))
                if change:
                    steps = [*done, step._replace(times=turn)]
                    last = run.steps[-1]
                    meant = at == len(run.steps) - 1 or step[:3] == last[:3]
                    return (
                        run._replace(
                            steps=steps,
                            verdict=old.verdict,
                            rules=old.rules + new.rules,
                            was=change[0],
                            now=change[1],
                        )
                        if meant
                        else None
                    )
                if new.verdict == "deny" and not trials[1].policy.reader.risk.get("denied"):
                    turn -= 1
                    break
            done += [step._replace(times=turn)] * bool(turn)
        return None

    def _trimmed(self, run: Witness, label: str, gap: Piece) -> Witness:
        """Without what makes no difference, and with the plainest target."""

        def attempt(**change: Any) -> None:
            nonlocal run
            less = self._run(run._replace(**change), label)
            run = less if less and {*less.rules} & own == {*run.rules} & own else run

        def ending(**change: Any) -> None:
            attempt(steps=[*run.steps[:-1], run.steps[-1]._replace(**change)])

        own, plain = {gap.part.name}, targets_of(gap, [gap])[:1]
        for target in (*(it.swapcase() for it in plain if gap.shape.wide), *plain):
            ending(target=target)
        for name in [*run.steps[-1].args]:
            if name not in str(gap.part.spec):
                kept = {key: it for key, it in run.steps[-1].args.items() if key != name}
                ending(args=USUAL.get(gap.op, {}) | kept)
        for at in reversed(range(len(run.steps) - 1)):
            attempt(steps=[*run.steps[:at], *run.steps[at + 1 :]] or run.steps)
        attempt(goal="")
        attempt(image="")
        attempt(context={})
        return run

    def _guesses(self, piece: Piece, shelf: Shelf) -> Iterator[Witness]:
        pick, chance = self._random.choice, self._random.random
        others = (*shelf.near(piece), *shelf.by_op[piece.op][: limits.DIFF_NEIGHBOURS * 8])
        near = [
            piece,
            *islice((it for it in others if not apart(piece, it)), limits.DIFF_NEIGHBOURS),
        ]
        parts = [*dict.fromkeys(it.part for it in near)]
        targets, pools = targets_of(piece, near), Pools(parts)
        causes = self._causes(parts)
        for turn in range(limits.DIFF_GUESSES if targets else 0):
            plain = chance() > turn / 40 or chance() < 0.3
            step = Step(
                piece.op,
                targets[0] if plain else pick(targets),
                pools.draw("args", piece, self._random),
            )
            if piece.op == "exec" and turn > limits.DIFF_GUESSES / 4 and chance() < 0.2:
                allowed = [it.shape.text for it in shelf.by_op["exec"][: limits.DIFF_NEIGHBOURS]]
                step = step._replace(
                    target=f"{pick([*allowed, 'x']).strip('*') or 'x'}; {step.target}"
                )
            context = pools.draw("context", None, self._random)
            run = Witness([step], context, pick(pools.images), "")
            yield (
                self._with_past(run, piece, pools, causes) if turn > 10 and chance() < 0.8 else run
            )

    def _causes(self, parts: Iterable[Part]) -> list[Part]:
        """The parts whose actions bear on these, each after those that bear on it."""
        found: dict[Part, None] = {}
        seen: set[tuple[str, str]] = set()

        def visit(part: Part) -> None:
            for kind, name in dict.fromkeys(rests_on(part.spec)):
                if (kind, name) not in seen:
                    seen.add((kind, name))
                    for side in self._sides:
                        named = side.declared.get(kind, {})
                        own = [it for key in named if name in ("", key) for it in named[key]]
                        own += [it for it in side.rules if kind == "risk" and "weight" in it.spec]
                        for each in own[: limits.DIFF_NEIGHBOURS]:
                            visit(each)
                            found[each] = None
            found.update(dict.fromkeys([*part.earlier(), *[part] * ("over" in part.spec)]))

        for part in parts:
            visit(part)
        return [*found]

    def _with_past(self, run: Witness, gap: Piece, pools: Pools, causes: list[Part]) -> Witness:
        pick, chance = self._random.choice, self._random.random
        last, steps = run.steps[0], []
        said = [last.target, *(it for f in pools.traced for it in reach(last.args, steps_of(f)))]
        said = [it for it in said if isinstance(it, str | int | float)]
        for part in (it for it in causes if chance() < min(0.6, 4 / len(causes))):
            piece = pick([*pieces(part)])
            if not (targets := targets_of(piece, [piece])):
                continue
            args, spec = Pools([part]).draw("args", piece, self._random), part.spec
            result: Any = {"exit_code": 0} if piece.op == "exec" else None
            for test in tests_of(spec.get("result"), False):
                result = put(result, test.steps, pick([*specimens.values(test)]))
            if isinstance(spec.get("result"), str):
                result = pick([result, *specimens.literals(spec["result"])])
            for field in texts(spec["fields"]) if "fields" in spec else ():
                result = put(result, steps_of(field), pick([*(said[1:] or said), "other"]))
            for mine, theirs in same_of(spec):
                value, there = (
                    next(iter(reach(last.args, steps_of(mine))), MISSING),
                    steps_of(theirs),
                )
                if value is not MISSING and there[:1] == ["result"]:
                    result = put(result, there[1:], value)
                elif value is not MISSING:
                    args = put(args, there[there[:1] == ["args"] :], value)
            step = Step(piece.op, targets[0], args, result)
            if "over" in spec or "weight" in spec:
                step = pick([step, last])._replace(times=pick(pools.repeats))
            steps.append(step)
        last = last._replace(wait=pick(pools.waits), elsewhere=bool(steps) and chance() < 0.1)
        goal = " ".join(f'"{it}"' for it in said) if pools.traced and chance() < 0.4 else ""
        return run._replace(steps=[*steps, last], goal=goal)
