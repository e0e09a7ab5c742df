"""What would permit a call. Changes are guessed from the rules, and kept only if they work."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from itertools import count, islice, takewhile
from typing import Any

from libos import limits
from libos.capabilities.action import OPS, Action
from libos.capabilities.arguments import ArgumentTest, OneOf, Range, number, reach, texts
from libos.capabilities.commands import parts
from libos.capabilities.durations import parse_duration
from libos.capabilities.globs import is_literal
from libos.capabilities.selectors import Selector
from libos.capabilities.targets import canonical
from libos.policy.clauses import Clause, Term
from libos.policy.policy import Policy
from libos.policy.provenance import as_text
from libos.policy.rules import SYSTEM, Rule
from libos.policy.terms import TARGET, steps_of
from libos.policy.tools.likeness import Spec, tests_for
from libos.policy.tools.moments import Moment, made_up, place_of
from libos.policy.tools.parts import tests_of
from libos.policy.tools.specimens import put
from libos.policy.tools.spelling import flow, literal, one_or_list
from libos.policy.trial import facts_of
from libos.policy.windows import UNIT

Guess = tuple[str, dict[str, Any], Moment]


@dataclass(frozen=True)
class Remedy:
    text: str
    change: dict[str, Any]


def remedies(policy: Policy, moment: Moment, rules: Sequence[Rule]) -> list[Remedy]:
    """`rules` are those that decided or nearly did."""
    found: dict[str, Remedy] = {}
    guesses = (guess for rule in rules for guess in _guesses(policy, moment, rule))
    for text, change, other in islice(guesses, limits.REMEDY_GUESSES):
        kind = ascii([(key, [*it] if isinstance(it, dict) else 0) for key, it in change.items()])
        if kind not in found and other.decide(policy).verdict == "permit":
            found[kind] = Remedy(text, change)
    return [*[*found.values()][: limits.REMEDIES], *filter(None, [_edit(policy, moment)])]


def _guesses(policy: Policy, moment: Moment, rule: Rule) -> Iterator[Guess]:
    situation, action = moment.situation, moment.actions[0]
    yield from _values(moment, "args", rule.selector.tests)
    for term, wide in _terms(rule.clause.terms, rule.selector.wide):
        key, written = term.key, term.written
        if key in ("args", "context"):
            yield from _values(moment, key, tests_of(written, wide))
        elif key == "image" and not wide:
            for name in filter(is_literal, texts(written)):
                other = moment.but(actor=situation.actor._replace(images=(name,)))
                yield f"Run it as the image {name}.", {"image": name}, other
        elif key == "labelled":
            for lifted in [
                *([each] for each in sorted(situation.labels)),
                sorted(situation.labels),
            ]:
                text = f"A person releases {' and '.join(lifted)}: `agentctl release PID LABEL`."
                yield text, {"release": lifted}, moment.but(labels=situation.labels - {*lifted})
        elif key == "stage" and situation.past:
            reader = policy.layers[rule.id.startswith(SYSTEM)].reader
            for stage in reader.names["stage"]:
                (past := situation.past.copy()).stages[reader.scope] = stage
                yield f"Do it in the stage {stage}.", {"stage": stage}, moment.but(past=past)
        elif key == "from" and situation.past:
            steps = steps_of(next(iter(written)))
            values = [action.target] if steps == [TARGET] else reach(action.args, steps)
            goal = " ".join(f'"{text}"' for text in map(as_text, values) if text)
            (past := situation.past.copy()).hear(goal)
            yield f"The user's goal names {goal!a:.200}.", {"goal": goal}, moment.but(past=past)
        elif key == "after" and not wide:
            yield from _first(policy, moment, written)
        elif key == "after" and "within" in written:
            yield _wait(moment, written["within"])
        elif key == "risk":
            yield from (_wait(moment, time) for time in ("10m", "1h", "4h", "24h", "7d"))
        elif key == "over" and rule.over:
            facts = facts_of([action], moment.now, situation)[0]
            if "sum" in written and (window := situation.windows.get(rule.over.id)):
                left = rule.over.most - window.total(rule.over.key(facts), moment.now)
                amount = left / UNIT if left % UNIT else left // UNIT
                field = written["sum"].removeprefix("args.")
                yield from _set(moment, "args", {field: amount}) if left > 0 else ()
            yield _wait(moment, written["per"])


def _terms(terms: Iterable[Term], wide: bool) -> Iterator[tuple[Term, bool]]:
    for term in terms:
        yield from _terms(term.inner, not wide) if term.inner else [(term, wide)]


def _values(moment: Moment, root: str, tests: Sequence[ArgumentTest]) -> Iterator[Guess]:
    """One value that gets round a deny or defer, or all that a permit lacks."""
    data = moment.actions[0].args if root == "args" else moment.situation.actor.context
    lacking = {}
    for test in tests:
        values = []
        if isinstance(test, Range):
            values = [it + step for step in (0, -1, 1) for it in test.operand.values()]
            if (given := number(test.read(data))) is not None:
                values.sort(key=lambda value: abs(value - float(min(max(given, -1e300), 1e300))))
        elif isinstance(test, OneOf):
            values = [*test.operand] if test.name == "in" else [test.operand]
            values += [not it for it in values if isinstance(it, bool)]
        fitting = [value for value in values if test.check(value) is not test.wide][:1]
        if fitting and test.holds(data) is test.wide:
            yield from _set(moment, root, {test.field: fitting[0]})
            lacking[test.field] = fitting[0]
    yield from _set(moment, root, lacking) if len(lacking) > 1 else ()


def _set(moment: Moment, root: str, values: dict[str, Any]) -> Iterator[Guess]:
    action, actor = moment.actions[0], moment.situation.actor
    if any("*" in field or "$" in field for field in values):
        return
    data = dict(action.args if root == "args" else actor.context)
    for field, value in values.items():
        data = put(data, field.split("."), value)
    if root == "context":
        other = moment.but(actor=actor._replace(context=data))
        yield f"Run it with the context {flow(values)}.", {root: values}, other
    elif len(moment.actions) == 1:
        other = moment._replace(actions=[action._replace(args=data)])
        yield f"Call it with {flow(values)}.", {root: values}, other


def _wait(moment: Moment, time: str) -> Guess:
    later = moment.but(windows=deepcopy(dict(moment.situation.windows)))  # reading one expires it
    later = later._replace(now=moment.now + parse_duration(time))
    return f"Wait {time}, while nothing else is done.", {"wait": time}, later


def _first(policy: Policy, moment: Moment, after: dict[str, Any]) -> Iterator[Guess]:
    """The earlier action has to be permitted itself, and leaves its own marks."""
    same, mine, situation = after.get("same", []), moment.actions[0].args, moment.situation
    args = {
        name: mine[name] for name in ([same] if isinstance(same, str) else same) if name in mine
    }
    for target in filter(is_literal, texts(after.get("target", "*")) if situation.past else ()):
        past, op = situation.past and situation.past.copy(), texts(after["op"])[0]
        other = moment.but(past=past, windows=deepcopy(dict(situation.windows)))
        (trial, subject), actions = other.trial(policy), made_up(op, target, args)
        if trial.judge(subject, actions, moment.now).verdict == "permit":
            trial.admit(subject, 0, actions, moment.now, target)
            trial.end(subject, 0, None)
            text = f"First, {op} {target}{f' with {flow(args):.200}' * bool(args)} succeeds."
            change = {"first": {"op": op, "target": target, "args": args}}
            yield text, change, moment._replace(situation=trial.situation(subject))


def _edit(policy: Policy, moment: Moment) -> Remedy | None:
    """In each layer, whatever stops the call has to make way before a permit can help."""
    edits: list[dict[str, Any]] = []
    layers, said = [], []
    for layer in (policy.base, *policy.layers[1:]):
        file = layer.sources[0].document.name
        name = f"the system policy, {file}," if layer.reader.system else file
        while (decision := moment.decide(layer)).verdict != "permit":
            rule = layer.rule(decision.rules[0]) if decision.rules else None
            alone = ((it, moment._replace(actions=[it]).decide(layer)) for it in moment.actions)
            stopped = (it for it, its in alone if its.verdict == decision.verdict)
            action = next(stopped, moment.actions[-1])
            pattern, reader = _pattern(action), copy(layer.reader)
            if len(edits) == limits.REMEDY_EDITS or not (rule or pattern):
                return None
            if rule and pattern and (narrower := _excepting(rule, pattern)):
                reader.rules = [narrower if it is rule else it for it in reader.rules]
                edits.append(
                    {"file": file, "rule": rule.id.removeprefix(SYSTEM), "except": pattern}
                )
                said.append(f"add {flow(pattern)} to the `except` of {rule.id} ({place_of(rule)})")
            elif rule:
                reader.rules = [it for it in reader.rules if it is not rule]
                reader.baseline = [it for it in reader.baseline if it is not rule]
                edits.append({"file": file, "disable": (id := rule.id.removeprefix(SYSTEM))})
                said.append(
                    f"in {name} drop all of {id} ({place_of(rule)}) with `disable: [{flow(id)}]`"
                )
            else:
                taken = {
                    id.removeprefix(SYSTEM)
                    for id in (*reader.owners, *(it.id for it in reader.rules))
                }
                id = next(it for n in count(1) if (it := f"permit-{n}") not in taken)
                spec: Spec = {"id": id, "effect": "permit", "op": action.op, "target": pattern}
                if action.op == "tool" and (tests := tests_for([action.args], tight=False)):
                    spec["args"] = tests
                if Selector(spec, wide=False).problems:
                    return None
                reader.rules = [*reader.rules, *Policy.parse(flow({"rules": [spec]})).rules]
                edits.append({"file": file, "add": spec})
                said.append(f"in {name} add the rule `{flow(spec)}`")
            weighed = "denied" in reader.risk or any(it.weight for it in reader.rules)
            if "risk" in reader.used and not weighed:
                return None  # it would no longer load
            layer = Policy(layer.sources, reader, shadow=layer.with_shadow)
        layers.append(layer)
    if moment.decide(layers[0].under(layers[1]) if layers[1:] else layers[0])[0] != "permit":
        return None
    return Remedy(f"Change the policy: {'; and '.join(said)}.", {"policy": edits})


def _pattern(action: Action) -> str | None:
    """The narrowest that has its target."""
    kind = OPS[action.op]
    if kind == "command":
        command = parts(action.target, action.args)[0][0]
        words = (*command.assignments, *command.words)
        plain = takewhile(lambda word: word.known and "*" not in word.value, words)
        return None if command.unknown else shlex.join(word.value for word in plain)
    if not (target := canonical(kind, action.target)):
        return None
    return literal(target) if kind != "url" else None if "*" in target else target.partition("?")[0]


def _excepting(rule: Rule, pattern: str) -> Rule | None:
    selector = rule.selector
    if not rule.place or rule.place[0].name.startswith("pack:"):
        return None
    spec = {"op": one_or_list([*selector.ops]), "except": [*selector.exceptions, pattern]}
    narrower = Selector(spec | ({"target": selector.targets} if selector.targets else {}), True)
    if narrower.problems or pattern in (*selector.targets, *selector.exceptions):
        return None
    narrower.tests = selector.tests
    return rule._replace(clause=Clause.of(narrower, rule.clause.terms))
