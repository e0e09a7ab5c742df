"""`audit erase`: what is asked for, what still needs it, and finishing once it is on record."""

import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from libos.capabilities.durations import parse_duration
from libos.errors import BadInput, LibosError, StoreError
from libos.kernel import erasing, index, policies
from libos.kernel.branches import Branches
from libos.kernel.erasing import FINISH, UNDER_WAY, unfinished
from libos.kernel.journal import Journal
from libos.kernel.lifecycle import check_context
from libos.kernel.needs import Needs, is_standing
from libos.kernel.people import who
from libos.kernel.questions import catalog
from libos.kernel.state import State
from libos.limits import SHOWN_ERASED
from libos.memory import gc, swaps


@dataclass(frozen=True)
class Erasure:
    processes: list[str] = field(default_factory=list)
    """Those that go."""
    payloads: int = 0
    shared: int = 0
    """How many versions of shared objects go with them."""
    blocked: dict[str, str] = field(default_factory=dict)
    """By process, why it has to stay."""
    done: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    pids: Sequence[str]
    context: Mapping[str, Any] | None
    older_than: str | None
    kill_failed: bool


def erase(
    kernel: Branches, policy: policies.Source, request: Request, yes: bool, by: str | None
) -> Erasure:
    """With nothing asked for, it only finishes an earlier one."""
    age = None if request.older_than is None else parse_duration(request.older_than)
    ways = {"process": request.pids, "context": check_context(request.context), "age": age}
    given = [way for way, value in ways.items() if value]
    if "process" in given and len(given) > 1:
        raise BadInput("Name processes, or give --context or --older-than, not both.")
    if not (given or yes):
        raise BadInput("Say what to erase: a PID, --context K=V or --older-than 90d.")
    journal, person = kernel._existing(), who(by)
    home, needs = journal.store.home, Needs(journal, policy, request.kill_failed)
    if given:
        journal.read(needs.catch_up)  # the long part, which holds up no writer

    def plan(_: None) -> tuple[Erasure, dict[str, erasing.Chain]]:
        asked = {state.pid: state for state in _select(journal, request)} if given else {}
        chains = {pid: erasing.taken(journal.chain(pid, it.last)) for pid, it in asked.items()}
        asked = {pid: state for pid, state in asked.items() if chains[pid]}
        blocked = needs.blocked(asked, chains) if asked else {}
        order = sorted(asked.keys() - blocked, key=lambda pid: asked[pid].first)
        going = {pid: chains[pid] for pid in order}
        records = [record for chain in going.values() for record in chain]
        objects = (journal.log.read(at)[1] for at, leaf in records if leaf["kind"] == "object")
        shared = sum(not said["name"].startswith("/") for said in objects)
        return Erasure(order, len(records), shared, blocked), going

    def job(_: None) -> Erasure:
        gc.keep_unpinned(journal.store)
        found, going = plan(None)
        if found.blocked and "age" not in given:
            reasons = [f"{pid} {why}" for pid, why in found.blocked.items()]
            more = [f"and {len(reasons) - SHOWN_ERASED:,} more"] * (len(reasons) > SHOWN_ERASED)
            raise BadInput("\n  ".join(["Nothing was erased:", *reasons[:SHOWN_ERASED], *more]))
        if going:
            marker.write(b"1")
            os.fsync(marker.fileno())
            swaps.sync(home, {"."})
            erasing.erase(journal, going, given[0], person, needs.windows)
        return found

    if not yes:
        found = journal.read(plan)[0]
        found.notes.extend(unfinished(home))
        return found
    with open(os.open(home / UNDER_WAY, os.O_RDWR | os.O_CREAT, 0o600), "wb", 0) as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        kernel.recover()
        with ExitStack() as alone:  # an `apply` that has begun would go on record too late
            gc.wait_for_pins(alone, journal.store)
            if swaps.pending(home):
                raise BadInput("Nothing was erased, as an `apply` has just been cut short. Retry.")
            found = journal.write(job)
        notes = _finish(kernel) if unfinished(home) or not given else []
        marker.truncate(0)
    return Erasure(**{**vars(found), "done": True, "notes": notes})


def _finish(kernel: Branches) -> list[str]:
    try:
        catalog.forget(kernel._journal().store.home)
        kernel.gc(erasing=True)
        return kernel._journal().store.scrub()
    except LibosError as error:
        raise StoreError(
            f"The erasure is on record, but its bytes may still be on disk. {error} Later, {FINISH}"
        ) from error


def _select(journal: Journal, request: Request) -> Iterator[State]:
    store, log = journal.store, journal.log
    for text in request.pids:
        yield (state := journal.state(index.find_pid(store, text)))
        yield from (journal.state(row.pid) for row in index.descendants(store, state))
    if request.pids:
        return
    wanted = {name: str(value) for name, value in (request.context or {}).items()}
    before = journal.now - parse_duration(request.older_than) if request.older_than else None
    fits: dict[str, bool] = {}  # by the first of a family, which has one context
    for row in journal.rows(
        "1 = 1" if before is None else "started <= ?", *[before] * bool(before)
    ):
        if wanted and row.root == row.pid:
            context = log.read_or(row.first, {"context": {}})[1]["context"]
            fits[row.pid] = all(it in context and str(context[it]) == wanted[it] for it in wanted)
        if wanted and not fits.get(row.root):
            continue
        last = log.leaf(row.last)
        if last["kind"] != "erase" and (before is None or last["time"] <= before):
            state = journal.state(row.pid)
            if before is None or not is_standing(state):
                yield state
