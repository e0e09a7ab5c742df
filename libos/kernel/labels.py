"""How a process comes by labels: from its own actions, from files, and from other processes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from libos.audit.records import Leaf
from libos.audit.store import Store
from libos.audit.values import freeze
from libos.capabilities.action import Action
from libos.capabilities.globs import Pattern
from libos.errors import BadInput
from libos.kernel.failures import printable
from libos.kernel.state import State
from libos.memory.branch import Branch
from libos.policy.policy import Policy
from libos.policy.rules import NAMING, is_name
from libos.policy.situation import Actor, Situation
from libos.policy.trial import facts_of

if TYPE_CHECKING:
    from libos.kernel.call import Call
    from libos.kernel.journal import Journal

Veils = Callable[[str, bool], bool]


def of_actions(policy: Policy, actions: Iterable[Action], now: int, how: Situation) -> set[str]:
    found = (policy.labels.matching(facts) for facts in facts_of(actions, now, how))
    return {label for each in found for label, _ in each}


def of_entries(policy: Policy, actor: Actor, op: str, names: Iterable[str]) -> set[str]:
    """Of the files or objects that a call shows without naming them."""
    do = {"do": "read" if op == "fs.read" else "get"}
    actions = (Action(op, name, do) for name in (names if op in policy.labels.ops else ()))
    return of_actions(policy, actions, 0, Situation(actor, assume=True))


def on_files(policy: Policy) -> dict[str, list[Pattern]]:
    patterns: dict[str, list[Pattern]] = {}
    for clause, label in policy.labels.items:
        if "fs.read" in clause.selector.ops:
            patterns.setdefault(label, []).extend(clause.selector.patterns["fs.read"][0])
    return patterns


def beneath(
    policy: Policy, actor: Actor, branch: Branch, path: str, veils: Veils, held: frozenset[str]
) -> set[str]:
    """Those that it lacks, of all that a command or a search could see."""
    wanted = {label: each for label, each in on_files(policy).items() if label not in held}

    def leads_on(folder: str) -> bool:
        return any(pattern.reaches(folder) for each in wanted.values() for pattern in each)

    found: set[str] = set()
    for entry, is_folder in branch.explore(path, leads_on) if wanted else ():
        near = any(pattern.matches(entry) for each in wanted.values() for pattern in each)
        if near and not veils(entry, is_folder):
            found |= of_entries(policy, actor, "fs.read", [entry])
            wanted = {label: each for label, each in wanted.items() if label not in found}
    return found - held


def nameless(path: str) -> str:
    """What an erasure leaves of a labelled file's path: a digest for each step along it."""
    steps = accumulate(path.rstrip("/").split("/"), "{}/{}".format)
    return "/".join(sha256(step.encode()).hexdigest()[:16] for step in steps)


def stains(store: Store, workspace: Path, path: str) -> Iterator[tuple[str | None, str]]:
    """Each file at or beneath a path that a labelled process has applied, with a label."""
    top = printable(str(workspace / path))
    sql = """SELECT path, label FROM stains WHERE path = ?1 OR path > ?2 || '/' AND path < ?2 || '0'
        OR path >= ?3 AND path < ?3 || '0'"""
    for name, label in store.query(sql, (top, top.rstrip("/"), nameless(top))):
        inner = name.removeprefix(printable(str(workspace))).lstrip("/")
        yield inner if name.startswith("/") else None, label


def stained(branch: Branch, path: str, veils: Veils = lambda *_: False) -> set[str]:
    found: set[str] = set()
    for name, label in stains(branch.store, branch.folder, path):
        with suppress(OSError):
            if name is None or (
                label not in found
                and ("\\" in name or branch.kind(name))
                and not veils(name, False)
            ):
                found.add(label)
    return found


def listed(branch: Branch, path: str, shown: Iterable[str]) -> set[str]:
    """The stains on a listing's names. A folder's was chosen by whoever wrote all that is in it."""
    rows, entries = (
        [*stains(branch.store, branch.folder, path)],
        {printable(it): it for it in shown},
    )
    names, depth = {name for name, _ in rows}, 1 if path == "." else path.count("/") + 2

    @cache
    def is_chosen(entry: str) -> bool:
        files = branch.walk(entries[entry]) if entry in entries else None
        return files is not None and (entry in names or all(printable(it) in names for it in files))

    tops = ((name and "/".join(name.split("/")[:depth]), label) for name, label in rows)
    return {label for top, label in tops if top is None or is_chosen(top)}


def of_refusal(call: "Call", actions: Sequence[Action], reason: str) -> Leaf:
    """That of a folder's move or delete can name a file in it."""
    run, (op, folder, args), paths = call.run, actions[0], [it.target for it in actions]
    inside = [path for path in paths if path.startswith(f"{folder}/")]
    if op != "fs.write" or args.get("do") not in ("move", "delete") or not run.workspace:
        return {}
    if not (inside and any(path != folder and repr(path[:200]) in reason for path in paths)):
        return {}
    applied = {label for _, label in stains(run.journal.store, run.workspace, folder)}
    return _given(of_entries(run.policy, run.origin.actor, "fs.read", inside), applied)


def _given(sourced: set[str], applied: set[str]) -> Leaf:
    """Marks that what-if takes as they are, since it can't work them out."""
    return marks(sourced, applied) | ({"given": 1} if sourced or applied else {})


def marks(sourced: set[str], applied: set[str]) -> Leaf:
    """For the leaf with which a process takes these."""
    found = {"labels": sourced | applied, "stained": applied}
    return {key: sorted(each) for key, each in found.items() if each}


def carries(state: State) -> Leaf:
    """For the leaf of what a process passes on."""
    return {"carries": sorted(state.labels)} if state.labels else {}


def of_host_files(call: "Call", files: Iterable[Path]) -> None:
    """The call shows these files, or their names, as they are outside any branch."""
    run, extras = call.run, call.extras
    sourced, applied = {*extras.get("labels", ())}, {*extras.get("stained", ())}
    for file in files:
        applied |= {label for _, label in stains(run.journal.store, file.parent, file.name)}
        if run.workspace and file.is_relative_to(run.workspace):
            name = str(file.relative_to(run.workspace))
            sourced |= of_entries(run.policy, run.origin.actor, "fs.read", [name])
    extras |= _given(sourced, applied)


# Inside a job


def hear(call: "Call", pid: str, position: int, carried: Iterable[str]) -> None:
    """The call hands its process what `pid` wrote at that position."""
    journal, extras = call.run.journal, call.extras
    if pid != call.run.pid:
        extras["heard"] = heard = {**extras.get("heard", {})}
        heard[pid] = max(position, heard.get(pid, 0))
    held = journal.state(call.run.pid).labels
    if new := [label for label in carried if label not in held]:
        lifted = journal.state(pid).lifted if pid else {}
        take(call, {label for label in new if lifted.get(label, 0) <= position})


def take(call: "Call", labels: set[str]) -> None:
    """With the call's outcome."""
    if labels:
        call.extras["labels"] = sorted(labels.union(call.extras.get("labels", ())))


def check_names(names: Sequence[str]) -> list[str]:
    for name in names or [""]:
        if not is_name(name):
            raise BadInput(f"{name!r} can't be a label: {NAMING}.")
    return sorted(set(names))


def release(journal: "Journal", state: State, names: list[str], said: Leaf) -> None:
    """It also vouches for the messages, objects and files that the process has written so far."""
    if missing := [name for name in names if name not in state.labels]:
        has = ", ".join(sorted(state.labels)) or "none"
        raise BadInput(f"Process {state.pid} has no label {missing[0]}. It has: {has}.")
    journal.append(state, {"kind": "label", "lifted": names}, freeze(said))
    rows = [(state.pid, name) for name in names]
    journal.store.write("DELETE FROM stains WHERE pid = ? AND label = ?", rows)


def stain_rows(leaf: Leaf, said: Leaf) -> list[tuple[str, str, str]]:
    """For the record of an `apply`."""
    return [(path, label, leaf["pid"]) for path in said["paths"] for label in leaf["carries"]]
