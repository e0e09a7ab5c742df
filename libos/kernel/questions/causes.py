"""`explain`: a step, who and what allowed it, and where its labels and arguments came from."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.audit.records import ERASED, Leaf
from libos.capabilities.grants import Grant, find
from libos.errors import BadInput, Erased
from libos.kernel import tracking
from libos.kernel.hindsight import explain_step
from libos.kernel.questions.catalog import Behind
from libos.kernel.questions.search import Hit, hit
from libos.kernel.questions.terms import Record, scalars
from libos.kernel.questions.tracing import Link, Tracer
from libos.kernel.questions.writers import family
from libos.kernel.state import State
from libos.policy.policy import Policy
from libos.policy.tools.explanation import Explanation

if TYPE_CHECKING:
    from libos.kernel.questions.asking import Questions

_PIECE = re.compile(r"\w[\w@.:/+-]{6,200}\w")


@dataclass(frozen=True)
class Granted:
    id: str
    spec: dict[str, Any]
    pid: str
    how: str
    """The record that made it: start, grant or restrict."""
    by: str | None
    """A person, or None if a process did."""
    depth: int
    """0 for the process's own, 1 for one that this rests on, and so on."""


@dataclass(frozen=True)
class Answered:
    answer: str
    by: str
    note: str
    time: int


@dataclass(frozen=True)
class Traced:
    name: str
    """A label, or an argument such as `cc.0` or `$target`."""
    value: str | None
    """The argument, or a telling part of it that came from elsewhere."""
    links: list[Link]
    """Nearest first. None at all if the program made it up."""


@dataclass(frozen=True)
class Chain:
    hit: Hit
    policy: Explanation | None
    """None if no policy judged it, or what it was judged on is gone. `notes` then says which."""
    rule_texts: dict[str, str]
    """Of the rules that decided, as their file had them then."""
    grants: list[Granted]
    answers: list[Answered]
    labels: list[Traced]
    arguments: list[Traced]
    notes: list[str]
    """What can't be shown, and why."""


def explain(kernel: "Questions", pid: str, step: int) -> Chain:
    if not 0 < step <= (steps := kernel._row(pid).steps):
        raise BadInput(f"Process {pid} has {steps} steps, so no step {step}.")
    policy, notes = None, []
    try:
        policy = explain_step(kernel, pid, step)
    except Erased as error:
        notes.append(f"A verdict can't be worked out again without its past. {error}")
    except BadInput:
        notes.append("No policy judged it.")
    with kernel._catalog(current=False) as catalog:  # only who wrote a file takes the index

        def job(_: None) -> Chain:
            return _chain(Tracer(catalog), pid, step, policy, notes)

        with suppress(Behind):
            return catalog.journal.read(job)
        catalog.catch_up(kernel.progress)
        return catalog.journal.read(job)


def _chain(
    tracer: Tracer, pid: str, step: int, policy: Explanation | None, notes: list[str]
) -> Chain:
    reader, journal = tracer.reader, tracer.catalog.journal
    records = [it for it in tracer.records(pid) if it[1].get("step") == step]
    records = [it for it in records if it[1]["kind"] != "release"]
    found, calls = hit(tracer.catalog, records), [it for it in records if it[1]["kind"] == "call"]
    position, leaf = calls[-1]
    shown = found.step
    texts = {}
    if "policy" in leaf:
        then = Policy.restore(journal.store.blob(leaf["policy"]).decode())
        ids = [
            *shown.rules,
            *(policy.rules if policy else ()),
            *(shown.shadow or {}).get("rules", ()),
        ]
        texts = {id: text for id in ids if (text := _rule_text(then, id))}

    answers = {at: it for at, it in records if it["kind"] in ("vote", "answer")}
    if "approval" in leaf:  # it may be one that was remembered from another step
        answers[leaf["approval"]] = journal.log.leaf(leaf["approval"])
    said = {at: reader.value(at) or {} for at in sorted(answers)}
    answered = [
        Answered(
            answers[at].get("answer", "vote"),
            it.get("by", ERASED),
            it.get("note", ""),
            answers[at]["time"],
        )
        for at, it in said.items()
    ]
    labels = [Traced(it, None, tracer.label(it, leaf["pid"], position)) for it in shown.labels]
    arguments = {} if shown.op == "model" else dict(shown.args)
    if shown.op.startswith(("fs.", "memory.")):
        arguments.pop("do", None)
    if shown.op not in ("tool", "model", "code") and not shown.erased:
        arguments = {"$target": shown.target} | arguments
    traced = _arguments(tracer, pid, calls[0][0], arguments)
    ends = (it.links[-1] for it in (*labels, *traced) if it.links and journal.log.partial)
    notes += [
        f"If another run wrote {path}, it is not in the bundle. Ask the store: `agentctl blame`."
        for path in dict.fromkeys(it.target for it in ends if it.op == "fs.read")
        if path != ERASED
    ]
    return Chain(found, policy, texts, _grants(tracer, calls[-1]), answered, labels, traced, notes)


def _rule_text(policy: Policy, id: str) -> str | None:
    rule = policy.rule(id) or (policy.shadow and policy.shadow.rule(id))
    if not (rule and rule.place):
        return None
    document, where = rule.place
    owners = (it for each in (policy, policy.shadow, policy.system) if each for it in each.sources)
    for source in (it for it in owners if it.document is document):
        first, *rest = source.text.split("\n")[document.line(where) - 1 :]
        depth = len(first) - len(first.lstrip())
        deeper = takewhile(lambda line: not line[: depth + 1].strip(), rest)  # noqa: B023
        return "\n".join(line[depth:].rstrip() for line in (first, *deeper)).rstrip()
    return None


def _grants(tracer: Tracer, call: Record) -> list[Granted]:
    """The search that the gate made, made again on the records up to then."""
    (stop, leaf), journal = call, tracer.catalog.journal
    if "policy" not in leaf or "by" in leaf or not (value := tracer.reader.value(stop)):
        return []
    state, used, revoked = State(journal.log), Counter[str](), set[str]()
    made: dict[str, Record] = {}
    for record in takewhile(lambda it: it[0] < stop, tracer.records(leaf["pid"])):
        state.fold(*record)
    for chain in family(journal, state.root):
        for position, other in takewhile(lambda it: it[0] < stop, chain):
            own = (other["pid"], other.get("step")) == (leaf["pid"], leaf["step"])
            used.update(() if own else other.get("uses", ()))
            revoked.update(other.get("revoked", ()))
            made |= dict.fromkeys(other.get("grants", ()), (position, other))
    how = {flag: True for flag in ("folder", "named") if flag in value[1]}

    def lineage(grants: Iterable[Grant], action: Any, depth: int) -> Iterator[Granted]:
        grant = find(grants, action, leaf["time"], used, revoked, **how)
        if isinstance(grant, str):
            return
        position, maker = made.get(grant.id, (0, {"pid": "", "kind": "start"}))
        said = (position and "parent" not in maker and tracer.reader.value(position)) or {}
        by = said.get("by", said.get("user"))
        yield Granted(grant.id, {**grant.spec}, maker["pid"], maker["kind"], by, depth)
        for bounds in grant.within:
            yield from lineage(bounds, action, depth + 1)

    actions = tracking.judged(leaf["op"], *value)
    every = (it for action in actions for it in lineage(state.grants.values(), action, 0))
    return [*{it.id: it for it in every}.values()]


def _fields(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields(f"{name}.{key}" if name else str(key), item)
    elif not isinstance(value, bool):
        shortest = limits.EXPLAIN_SHORTEST_CHARS
        yield from ((name, it) for it in scalars(value) if len(it.strip()) >= shortest)


def _arguments(tracer: Tracer, pid: str, until: int, arguments: Leaf) -> list[Traced]:
    whole = [*islice(_fields("", arguments), limits.EXPLAIN_VALUES)]
    pieces = ((name, it[0]) for name, text in whole for it in _PIECE.finditer(text))
    telling = dict.fromkeys(it for it in pieces if not it[1].isalpha() and it not in whole)
    wanted = [*whole, *islice(telling, limits.EXPLAIN_VALUES)]
    firsts = tracer.firsts(pid, until, {it: it[1] for it in wanted})
    traced, origins = [], {name: firsts.get((name, text)) for name, text in whole}
    for name, text in wanted:
        first = firsts.get((name, text))
        if (name, text) in whole or (first and first != origins[name]):
            traced.append(Traced(name, text, tracer.value(text, first)))
    return sorted(traced, key=lambda it: [*origins].index(it.name))
