"""Object Memory as a process has it: its names, its world and the types that bind it."""

from collections.abc import Iterator, Mapping
from typing import Any

from libos import limits
from libos.capabilities.targets import compile_pattern
from libos.documents import Problem
from libos.errors import BadInput
from libos.kernel import index
from libos.kernel.history import NEVER
from libos.kernel.journal import Journal
from libos.kernel.state import State
from libos.kernel.tracking import opening
from libos.memory.objects import Layers, Objects

Schemas = Mapping[str, dict[str, Any]]


def setting_problems(key: str, value: Any) -> Iterator[Problem]:
    if key == "window":
        if type(value) is not int or value < limits.LEAST_WINDOW:
            yield (
                (),
                f"must be the model's context in tokens, a whole number from {limits.LEAST_WINDOW}",
            )
        return
    if not isinstance(value, Mapping) or not all(isinstance(it, str) and it for it in value):
        yield (), 'must map key patterns to JSON Schemas: {"tasks/*": {type: object}}'
        return
    from libos.memory.schemas import problems

    for pattern, schema in value.items():
        try:
            compile_pattern("name", pattern, False)
        except BadInput as error:
            yield (pattern,), str(error)
        yield from (((pattern, *where), why) for where, why in problems(schema))
        if isinstance(schema, dict) and type(schema.get("version", 1)) is not int:
            yield (pattern, "version"), "must be a whole number"


def name_of(state: State | None, key: Any, whole: bool = True) -> str:
    """Unless `whole`, it is the start of a key."""
    if not (
        isinstance(key, str)
        and len(key) <= limits.KEY_CHARS
        and key.isprintable()
        and not key.startswith(("/", " "))
        and not (whole and key[-1:] in ("", "/", " "))
    ):
        raise BadInput(
            f"{key!r:.100} is not a key. Write NAMESPACE/KEY, or a bare KEY for a private object, "
            f"in at most {limits.KEY_CHARS} printable characters."
        )
    if "/" in key:
        return key
    if state is None:
        raise BadInput(f"Write NAMESPACE/{key}, or name the process whose private object it is.")
    return f"/{state.origin}/{key}"


def check_arguments(args: Mapping[str, Any]) -> None:
    version, limit = args.get("version", 0), args.get("limit", 1)
    if type(version) is not int or not 0 <= version < NEVER:
        raise BadInput(f"A version is a whole number, not {version!r:.100}.")
    if type(limit) is not int or not 0 < limit <= limits.PAGE_ENTRIES:
        raise BadInput(f"A page has 1 to {limits.PAGE_ENTRIES} entries, not {limit!r:.100}.")
    for name in ("query", "after"):
        if not isinstance(args.get(name, ""), str):
            raise BadInput(f"`{name}` must be text.")


def seen_by(journal: Journal, state: State | None) -> Objects:
    if state is None or state.fork is None:
        return Objects(journal.log, [("", NEVER)])
    state.layers = state.layers or _layers(journal, state.fork)
    return Objects(journal.log, state.layers)


def _layers(journal: Journal, pid: str) -> Layers:
    layers, cut = [], NEVER
    while True:
        leaf = opening(journal, pid)[0]
        if leaf["kind"] == "fork":
            layers.append((pid, cut))
            pid, cut = leaf["source"], min(cut, leaf["cut"])
        elif "fork" in leaf:
            pid = leaf["fork"]
        else:
            return [*layers, ("", cut)]


def check_type(journal: Journal, state: State, key: str, value: Any) -> None:
    """A writer is bound by the latest schemas for each pattern, among its own and the store's."""
    binding = _matching(state.spec["settings"].get("schemas", {}), key)
    if "/" in key:
        declared = [pair for each in _declared(journal) for pair in _matching(each, key)]
        binding += [pair for pair in declared if pair not in binding]
        versions = sorted((pattern, schema.get("version", 1)) for pattern, schema in binding)
        binding = [it for it in binding if it[1].get("version", 1) == dict(versions)[it[0]]]
    for pattern, schema in binding:
        from libos.memory.schemas import misfit

        if why := misfit(schema, value):
            raise ValueError(f"{key} was not written, as it must fit the type of {pattern}: {why}.")


def _matching(schemas: Schemas, key: str) -> list[tuple[str, dict[str, Any]]]:
    return [
        (pattern, schema)
        for pattern, schema in schemas.items()
        if ("/" in pattern) == ("/" in key) and compile_pattern("name", pattern, False).matches(key)
    ]


def _declared(journal: Journal) -> Iterator[Schemas]:
    for digest, position in journal.store.query("SELECT * FROM types ORDER BY position"):
        if digest not in journal.types:
            leaf, spec = journal.log.read_or(position, None)
            spec = spec or journal.state(leaf.get("pid", "")).spec  # an erasure keeps its types
            if leaf["kind"] != "start" or index.types_of(spec) != digest:
                raise journal.store.tampered(f"its index of types differs at record {position}")
            journal.types[digest] = spec["settings"]["schemas"]
        yield journal.types[digest]
