"""A short policy under which recorded actions pass, and unlike ones don't."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple, cast

from libos import limits
from libos.capabilities.action import OPS, Action
from libos.capabilities.commands import INCIDENTAL, Command, parts
from libos.capabilities.selectors import Selector
from libos.capabilities.targets import canonical, compile_pattern
from libos.capabilities.urls import origin_of
from libos.errors import BadInput
from libos.policy.policy import Policy
from libos.policy.situation import NOTHING, Actor, Situation
from libos.policy.tools import generalizing as general
from libos.policy.tools.generalizing import Parts
from libos.policy.tools.likeness import Spec, forms_of, passing, telling, tests_for
from libos.policy.tools.spelling import flow, literal, one_or_list, quoted

WIDTH = 100

_KEPT = ("do", "method", "inert", "command", "more", INCIDENTAL)
_HEADER = (
    "# Learned from recorded runs. Read it before you enforce it: it has no rule over history."
)


class Seen(NamedTuple):
    verdict: (
        str  # permit if it ran freely, defer if a person approved it, and deny if it didn't run
    )
    images: tuple[str, ...]
    action: Action
    how: Mapping[str, bool] = NOTHING
    beneath: bool = False  # it stands for all that is beneath its target too


Group = Mapping[str, list[Seen]]
"""The actions of one image and op, by verdict."""


def learn(observed: Iterable[Seen]) -> tuple[str, list[str]]:
    """The policy's text, and the notes at its top."""
    every = _distinct(observed)
    if not any(seen.verdict != "deny" for seen in every):
        raise BadInput("No action of these runs was admitted, so there is nothing to learn.")
    images = {seen.images for seen in every}
    scoped = (
        any(len(it) > 1 for it in images) and len({it[0] for it in images}) <= limits.LEARNED_IMAGES
    )
    groups: dict[tuple[str, str], dict[str, list[Seen]]] = defaultdict(lambda: defaultdict(list))
    for seen in every:
        if seen.verdict != "deny" or _decide(Policy.permissive(), seen)[0] != "deny":
            groups[seen.images[0] if scoped else "", seen.action.op][seen.verdict].append(seen)
    rules: dict[str, Spec] = {}
    for (image, op), group in sorted(groups.items()):
        for name, spec in {"tool": _tools, "exec": _commands}.get(op, _targets)(op, group):
            stem = re.sub(r"\W+", "-", f"{image} {'ask ' * (spec['effect'] == 'defer')}{name}")
            ids = (f"{stem.strip('-')[:60] or op}{f'-{n}' * (n > 1)}" for n in count(1))
            id = next(it for it in ids if it not in rules and Policy.permissive().rule(it) is None)
            spec = {"id": id, "effect": spec["effect"], "op": op, **spec}
            rules[id] = {k: v for k, v in (spec | {"image": literal(image)}).items() if v}
    return _checked(every, [*rules.values()], [])


def _distinct(observed: Iterable[Seen]) -> list[Seen]:
    """Without what nothing is learned from, such as a file's data."""
    found: dict[Any, Seen] = {}
    for seen in observed:
        op, target, args = seen.action
        args = _brief(args) if op == "tool" else {key: args[key] for key in _KEPT if key in args}
        if op in OPS and (target := canonical(OPS[op], target) or ""):
            target = target.partition("?")[0] if op == "net" else target
            target = parts(target, args)[0][0] if op == "exec" else target
            key = seen.verdict, seen.images, op, target, repr(args), seen.beneath, len(seen.how)
            found[key] = seen._replace(action=Action(op, target, args))
    return [found[key] for key in sorted(found)]


def _brief(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _brief(item) for key, item in value.items()}
    return " " if isinstance(value, str | bytes) and len(value) > 2000 else value


def _decide(policy: Policy, seen: Seen) -> tuple[str, list[str], str]:
    how: Any = seen.how
    return policy.decide(seen.action, situation=Situation(Actor(images=seen.images)), **how)


# Files, URLs, objects and names


def _patterns(op: str, wanted: Collection[Seen], avoid: Collection[Seen] = ()) -> list[str]:
    if op == "net":
        return general.cover_urls(*([it.action.target for it in each] for each in (wanted, avoid)))
    if op == "exec":
        ours, others = ({general.leading(_words(it)) for it in each} for each in (wanted, avoid))
        return general.cover_commands(ours - {()}, others)
    names = {seen.action.target for seen in wanted}
    if OPS[op] != "path" and not op.startswith("memory") and len(names) <= limits.LEARNED_PATTERNS:
        return sorted(literal(name).replace(" ", "[ ]") for name in names)
    cover = general.cover if OPS[op] == "path" else general.cover_names
    return cover({*map(_path, wanted)}, {*map(_path, avoid)})


def _path(seen: Seen) -> Parts:
    """No two runs of git write the same objects."""
    path = general.parts_of(seen.action.target, seen.beneath)
    if ".git" in path and seen.action.args.get("command"):
        return (*path[: path.index(".git") + 1], general.BENEATH)
    return path


def _targets(op: str, group: Group) -> Iterator[tuple[str, Spec]]:
    name = op.removeprefix("fs.")
    methods: dict[str, set[Any]] = defaultdict(set)
    kinds: dict[tuple[str, ...], list[Seen]] = defaultdict(list)
    for seen in group["permit"] if op == "net" else ():
        methods[origin_of(seen.action.target)].add(seen.action.args.get("method"))
    for seen in group["permit"]:
        its = methods[origin_of(seen.action.target)] if op == "net" else set()
        kinds[(*sorted(its),) if all(map(general.is_word, its)) else ()].append(seen)
    for used, own in sorted(kinds.items()):
        spec = _permit(op, _patterns(op, own), group)
        if used:
            spec["args"] = {"method": one_or_list([*used])}
        if op == "fs.write" and all(_only_writes(it.action.args) for it in own):
            spec["args"] = {"do": ["write", "edit"]}
        yield from [(name, spec)] * bool(spec["target"])
    if asked := _patterns(op, group["defer"], [*group["permit"], *group["deny"]]):
        spec = {"effect": "defer", "target": one_or_list(asked)}
        key = "method" if op == "net" else "do"
        ours, free = ({it.action.args.get(key) for it in group[v]} for v in ("defer", "permit"))
        if free and ours.isdisjoint(free) and all(map(general.is_word, ours)):
            spec["args"] = {key: one_or_list(sorted(ours))}
        yield name, spec


def _only_writes(args: Mapping[str, Any]) -> bool:
    return args.get("do") in ("write", "edit") and "command" not in args


def _permit(op: str, patterns: list[str], group: Group) -> Spec:
    """What was refused is taken out again, as far as that stops nothing that ran."""
    spec: Spec = {"effect": "permit", "target": one_or_list(patterns)}
    if not (patterns and group["deny"]):
        return spec
    selector, ran = Selector({"op": op, **spec}, False), [*group["permit"], *group["defer"]]
    targets = {seen.action.target for seen in ran}
    hit = [it for it in group["deny"] if selector.selects(op, it.action.target, False)]
    hit = [it for it in hit if it.action.target not in targets]
    free, exceptions = {seen.action.target for seen in group["permit"]}, []
    found = _patterns(op, hit, ran) if hit else []
    for text in found:
        matches = compile_pattern(OPS[op], text, True).matches
        if len(found) * len(free) > 10**6 or not any(map(matches, free)):
            exceptions.append(text)
    return spec | {"except": one_or_list(exceptions)}


# Commands


def _command(seen: Seen) -> Command:
    return cast(Command, seen.action.target)  # as `_distinct` left it


def _words(seen: Seen) -> list[str]:
    command = _command(seen)
    return [word.value for word in (*command.assignments, *command.words)]


def _commands(op: str, group: Group) -> Iterator[tuple[str, Spec]]:
    """Where leading words would hand over an interpreter, the whole is spelt out, or it asks."""
    plain, exact, asked = [], set(), set()
    for seen in (*group["permit"], *group["defer"]):
        command, words = _command(seen), _words(seen)
        lead, skip = general.leading(words), len(command.assignments)
        if seen.verdict == "permit" and seen.action.args.get(INCIDENTAL):
            continue
        closed = len(lead) > skip and not (command.unknown or general.is_open(lead[skip:]))
        if seen.verdict == "permit" and closed:
            plain.append(seen)
            continue
        private = any(general.is_private(words, at) for at in range(len(words)))
        # With no script named, an interpreter runs what it is piped.
        fed = words[-1] == "-" or all(re.fullmatch(r"-[^V-]\w*", it) for it in words[skip + 1 :])
        fed &= not words[-1].endswith("make")
        spelt = (
            len(command) <= limits.LEARNED_COMMAND_CHARS
            and command.isprintable()
            and "${…}" not in command
        )
        spelt &= not (private or fed or command.unknown or any(" " in it for it in words))
        if seen.verdict == "permit" and spelt:
            exact.add(str(command))
        else:
            asked.add(_asking(words[skip:] or words, command))
    if len(exact) > limits.LEARNED_PATTERNS:
        spilt = [parts(text, {})[0][0] for text in exact]
        asked |= {_asking([word.value for word in it.words], it) for it in spilt}
        exact.clear()
    if plain:
        yield "commands", _permit(op, _patterns(op, plain), group)
    if exact:
        listed = ", ".join(map(quoted, sorted(exact)))
        yield "exact-commands", {"effect": "permit", "when": f"target in [{listed}]"}
    if asked:
        others = {general.leading(_words(seen)) for seen in (*plain, *group["deny"])}
        yield (
            "commands",
            {"effect": "defer", "target": one_or_list(general.cover_commands(asked, others))},
        )


def _asking(words: list[str], command: Command) -> Parts:
    """A command that can't be read fires any defer on commands."""
    return ("eval",) if command.unknown else general.leading(words) or ("eval",)


# Tools


def _tools(op: str, group: Group) -> Iterator[tuple[str, Spec]]:
    calls: dict[str, dict[str, list[Mapping[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for seen in (*group["permit"], *group["defer"], *group["deny"]):
        calls[seen.action.target][seen.verdict].append(seen.action.args)
    bare = []
    for name, its in sorted(calls.items()):
        target, free, asked = literal(name).replace(" ", "[ ]"), its["permit"], its["defer"]
        forms = forms_of(free, tight=False)
        if passing(forms, [*asked, *its["deny"]]):
            forms = forms_of(free, tight=True)
        for tests in forms:
            spec = {"effect": "permit", "target": target, "args": tests}
            if slipping := passing([tests], its["deny"]):
                spec["unless"] = telling(slipping, [*free, *asked])
            bare += [target] * (not tests and not spec.get("unless"))
            yield from [(name, spec)] * bool(tests or spec.get("unless"))
        if asked:
            apart = forms and all(forms) and not passing(forms, asked)
            tests = tests_for([*free, *asked] if apart else asked, not apart, wide=True)
            unless = one_or_list([{"args": each} for each in forms]) if apart else None
            yield name, {"effect": "defer", "target": target, "args": tests, "unless": unless}
    if bare:
        yield "tools", {"effect": "permit", "target": one_or_list(bare)}


# The result


def _checked(every: list[Seen], rules: list[Spec], disabled: list[str]) -> tuple[str, list[str]]:
    """Each action is decided under the text that is printed. The notes say where it falls short."""
    lines = ["default: deny", *[f"disable: {flow(disabled)}"] * bool(disabled), "rules:"]
    lines += [line for rule in rules for line in _written(rule)]
    policy, odd = Policy.parse("\n".join(lines)), defaultdict(set)
    for seen in every:
        verdict, ids, _ = _decide(policy, seen)
        if verdict != seen.verdict and (seen.verdict, verdict) != ("deny", "defer"):
            odd[seen.verdict, verdict].update(ids or [seen.action.op])
    stopping = {id for (_, new), ids in odd.items() if new == "deny" for id in ids}
    if needed := [it.id for it in policy.reader.baseline if it.id in stopping]:
        return _checked(every, rules, [*disabled, *needed])  # the runs had these disabled too
    was = {"permit": "ran freely", "defer": "were approved", "deny": "were refused"}
    now = {"permit": "permitted", "defer": "deferred", "deny": "denied"}
    notes = [
        f"Some actions that {was[old]} are {now[new]} here, as this can't tell them from others: "
        f"see {', '.join(sorted(ids)[: limits.LEARNED_VALUES])}."
        for (old, new), ids in sorted(odd.items())
    ]
    reads = [seen.action.args for seen in every if seen.action.op == "fs.read"]
    if any(args.get("do") in ("command", "search") for args in reads):
        notes.append("No record says which files a command or search read, so it keeps its view.")
    if any(args.get("more") for args in reads):
        notes.append("More files were hidden than are on record. Keep the rules that hid them.")
    return "\n".join([_HEADER, *(f"# {note}" for note in notes), *lines, ""]), notes


def _written(rule: Spec) -> list[str]:
    if len(line := f"  - {flow(rule)}") <= WIDTH:
        return [line]
    lines = []
    for key, value in rule.items():
        if len(line := f"    {key}: {flow(value)}") <= WIDTH or isinstance(value, str):
            lines.append(line)
        elif isinstance(value, dict):
            lines += [f"    {key}:", *(f"      {flow(k)}: {flow(v)}" for k, v in value.items())]
        else:
            lines += [f"    {key}:", *(f"      - {flow(item)}" for item in value)]
    return [f"  - {lines[0].lstrip()}", *lines[1:]]
