"""Which of the due processes a node takes.

The nodes split the range of pids evenly. Each takes what is due in its own part at once, and from
the rest whatever stays due for a whole beat. This only spreads work: the log says who owns what.
"""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from itertools import islice
from typing import Any

from libos import limits
from libos.cluster import nodes
from libos.kernel import events, registry
from libos.kernel.dispatcher import Dispatcher
from libos.kernel.images import Loaded
from libos.kernel.journal import Journal
from libos.kernel.listing import among, json_list
from libos.kernel.process import Process
from libos.kernel.run import Watch
from libos.kernel.runner import Program
from libos.kernel.state import State
from libos.sandbox.container import probe
from libos.sandbox.container.spec import Sandbox

log = logging.getLogger("libos")
_PART = (
    "substr(pid, 1, 4) BETWEEN ? AND ?"  # not the pid itself, whose index would be the wrong one
)
_PARTS = 16**4


class Placement(Dispatcher):
    keeps_children = False

    def __init__(self, journal: Journal, name: str, resources: Mapping[str, float]) -> None:
        super().__init__(journal, asyncio.get_running_loop(), None, Watch(request=events.asked))
        self.name, self.resources, self.drained = name, resources, False
        self._part = "0000", "ffff"
        self._waiting: set[tuple[str, int]] = set()  # due at the last beat, each with its `last`
        self._overdue: set[str] = set()
        self._until: dict[str, float] = {}  # when each that was passed by gets another look
        self._lacks: dict[str, str] = {}
        self._told: dict[str, str] | None = None
        self._queued: dict[str, Mapping[str, float]] = {}  # for resources that others hold
        self._folderless: set[str] = set()
        self._taking: list[Mapping[str, float]] = []
        self._prober = ThreadPoolExecutor(1, "libos-probe")
        self._probes: dict[Sandbox, Future[str]] = {}
        self._probed = 0.0

    async def beat(self) -> None:
        now, before = time.monotonic(), self._waiting
        again = {pid for pid, until in self._until.items() if until < now}
        told = dict(islice(self._lacks.items(), limits.NODE_REASONS))
        self._waiting = await asyncio.to_thread(self._look, told, json_list(self._passed - again))
        due = {pid for pid, _ in self._waiting}
        for pid in again:
            self._recall(pid)
            if pid not in due:
                self._lacks.pop(pid, None)
        self._folderless &= due | self._passed
        self._overdue = {pid for pid, _ in before & self._waiting} | (again & due)
        self._next = 0 if self._overdue else self._next

    def _look(self, lacks: dict[str, str], passed: str) -> set[tuple[str, int]]:
        journal, store = self.journal, self.journal.store
        mine = journal.owners.enrol()
        if mine not in (drained := nodes.drained(store)) or lacks != self._told:
            nodes.enter(store, mine, self.name, self.resources, lacks, self.drained)
            self._told = lacks
        self.drained = drained.get(mine, self.drained)
        serving = sorted({mine, *(owner for owner in drained if not drained[owner])})
        low, high = (_PARTS * (serving.index(mine) + n) // len(serving) for n in (0, 1))
        self._part = f"{low:04x}", f"{high - 1:04x}"
        sql = f"SELECT pid, last FROM processes WHERE wake <= ? AND NOT {among('pid')} LIMIT ?"
        return {*store.query(sql, (int(journal.clock() * 1000), passed, limits.NODE_LOOKAHEAD))}

    def _pids(self, where: str, *values: Any, most: int = 1) -> list[str]:
        self._taking = []
        held = self._held()
        for pid, needs in [*self._queued.items()]:
            if self._fits(needs, held):
                held.update(needs)
                self._recall(pid)
                self._overdue.add(pid)
        found = super()._pids(f"{where} AND {_PART}", *values, *self._part, most=most)
        while self._overdue and len(found) < most:
            some = {self._overdue.pop() for _ in range(min(most - len(found), len(self._overdue)))}
            others = json_list(some - {*found})
            found += super()._pids(f"{where} AND {among('pid')}", *values, others, most=most)
        return found

    def _load(self, state: State, images: dict[str, Loaded]) -> tuple[Process, Program] | None:
        self._check(state)
        loaded = None if state.pid in self._passed else super()._load(state, images)
        if loaded:
            self._lacks.pop(state.pid, None)
            self._taking.append(_needs(state.spec))
        return loaded

    def _check(self, state: State) -> None:
        """Passes it by, unless this node has all that it needs."""
        pid, spec, needs = state.pid, state.spec, _needs(state.spec)
        ops = {op.partition(".")[0] for grant in state.grants.values() for op in grant.ops}
        if not self._fits(needs, {}):
            wanted = ", ".join(f"{name}: {amount:g}" for name, amount in needs.items())
            return self._lack(state, "its resources", f"It needs {wanted}.")
        if missing := _missing([state.policy_path]):
            return self._lack(state, "its policy file", missing)
        files = [spec["image"].get("mcp"), *spec["settings"].get("skills", ())]
        if missing := _missing(files + [spec["image"]["path"]] * ("spawn" in ops)):
            return self._lack(state, "its image's files", missing)
        if _runs_only_javascript(state) and not find_spec("quickjs_rs"):
            return self._lack(state, "its sandbox", "Run pip install 'libos[js]'.")
        if "exec" in ops:
            sandbox = Sandbox(**spec["enclosure"].get("sandbox", {}))
            if sandbox not in self._probes:
                self._probes[sandbox] = self._prober.submit(probe.check, sandbox)
                self._probed = time.monotonic()
            if not self._probes[sandbox].done():
                return self._pass(pid, 0)
            if error := self._probes[sandbox].exception():
                if time.monotonic() - self._probed > limits.NODE_RETRY_SECONDS:
                    del self._probes[sandbox]  # it may have been mended by now
                    return self._pass(pid, 0)
                return self._lack(state, "its sandbox", str(error))
        if ops & {"fs", "exec"} and _missing([spec["workspace"]]) and pid not in self._folderless:
            self._folderless.add(pid)  # a node that has its live paths too gets the first chance
            return self._pass(pid, limits.NODE_FOLDER_SECONDS)
        if not self._fits(needs, self._held()):
            self._queued[pid] = needs
            self._pass(pid, limits.NODE_RETRY_SECONDS)

    def _refuse(self, state: State, error: Exception) -> None:
        self._lack(state, "its code, variables or secrets", str(error))

    def _lack(self, state: State, what: str, why: str) -> None:
        if self._lacks.get(state.pid) != what:
            said = "%s (%s) is passed by, as this node lacks %s. %s"
            log.info(said, state.pid, state.spec["name"], what, why, extra={"pid": state.pid})
        self._lacks[state.pid] = what
        self._pass(state.pid, limits.NODE_RETRY_SECONDS)

    def _pass(self, pid: str, seconds: float) -> None:
        self._passed.add(pid)
        self._until[pid] = time.monotonic() + seconds

    def _recall(self, pid: str) -> None:
        self._passed.discard(pid)
        self._until.pop(pid, None)
        self._queued.pop(pid, None)

    def _held(self) -> Counter[str]:
        held = Counter[str]()
        for needs in filter(
            None, [*self._taking, *(_needs(r.spec) for r in [*self.live.values()])]
        ):
            held.update(needs)
        return held

    def _fits(self, needs: Mapping[str, float], held: Mapping[str, float]) -> bool:
        return all(
            round(amount + held.get(name, 0), 6) <= self.resources.get(name, 0)
            for name, amount in needs.items()
        )


def _needs(spec: Mapping[str, Any]) -> Mapping[str, float]:
    return spec["settings"].get("resources", {})  # type: ignore[no-any-return]


def _missing(paths: Iterable[str | None]) -> str:
    return " ".join(f"There is no {path}." for path in paths if path and not os.path.exists(path))


def _runs_only_javascript(state: State) -> bool:
    grants = [*state.grants.values()]
    javascript, python = (registry.covered(grants, "code", it) for it in ("javascript", "python"))
    return javascript and not python
