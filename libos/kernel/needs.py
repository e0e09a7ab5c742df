"""What still needs a process's payloads, so that it can't be erased yet. It runs inside a job."""

import time
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache, partial

from libos.kernel import approvals, index, policies, tracking
from libos.kernel.erasing import Chain
from libos.kernel.journal import Journal
from libos.kernel.lifecycle import has_owner
from libos.kernel.state import OVER, State
from libos.policy.policy import Policy
from libos.policy.windows import Counters


def _is_token(state: State) -> bool:
    return "token" in state.spec and state.root == state.pid


def _is_pins(state: State) -> bool:
    return state.spec["name"].startswith("mcp-pins:") and not (state.spec["image"] or state.source)


def is_standing(state: State) -> bool:
    """It is the operator's set-up and no run, so age does not take it."""
    return _is_token(state) or _is_pins(state)


class Needs:
    def __init__(self, journal: Journal, own: policies.Source, kill_failed: bool) -> None:
        self._journal, self._own, self._kill_failed = journal, own, kill_failed
        self._origin = lru_cache(4096)(partial(tracking.find_origin, journal))
        self._counters: dict[str, Counters] = {}
        self._digests: set[str] = set()
        self._seen = 0

    def catch_up(self, _: None = None) -> None:
        """Learn the windows of every policy on record, and of those in use as their files are."""
        journal, store = self._journal, self._journal.store
        if not self._seen:
            self._learn(policies.for_start(self._own))
            for row in index.listed(store, f"state NOT IN {OVER}"):
                state = journal.state(row.pid)
                held = policies.for_waking(store, state.policy_path, state.policy_digest)
                self._learn(policies.in_force(held))
        start, self._seen = self._seen, journal.log.tree.size
        for _at, leaf, _payload in journal.log.stream(start, self._seen):
            if "policy" in leaf and leaf["policy"] not in self._digests:
                self._digests.add(leaf["policy"])
                self._learn(Policy.restore(store.blob(leaf["policy"]).decode()))

    def _learn(self, policy: Policy) -> None:
        for each in (policy, policy.shadow):
            if each and each.counters:
                self._counters[each.counters.id] = each.counters

    def blocked(self, asked: Mapping[str, State], chains: Mapping[str, Chain]) -> dict[str, str]:
        """Those of them that have to stay, each with why."""
        self.catch_up()
        journal, found = self._journal, dict[str, str]()
        for pid, state in asked.items():
            if why := self._by_itself(state) or self._by_window(chains[pid]):
                found[pid] = why
        holds: dict[str, list[tuple[str, str]]] = defaultdict(list)  # what stays if a process does
        for root in {state.root for state in asked.values()}:
            for row in index.listed(journal.store, "parent IS NOT NULL AND root = ?", root):
                opening = journal.log.leaf(row.first)
                if opening["kind"] == "fork":
                    holds[row.pid].append(
                        (opening["source"], f"is the past of the fork {row.pid}.")
                    )
                if parent := opening.get("parent"):
                    holds[row.pid].append((parent, f"has a child that stays, {row.pid}."))
                    if row.pid in asked and _may_wait(journal.state(parent)):
                        holds[parent].append((row.pid, f"has an unfinished parent, {parent}."))
        others = (pid for pid in holds if pid not in asked and not tracking.is_erased(journal, pid))
        staying = [*found, *others]
        while staying:
            for pid, why in holds.get(staying.pop(), ()):
                if pid in asked and pid not in found:
                    found[pid] = why
                    staying.append(pid)
        return {pid: found[pid] for pid in asked if pid in found}

    def _by_itself(self, state: State) -> str | None:
        pid = state.pid
        if _is_pins(state):
            return "holds the pins of an MCP server. Without them a changed tool would be trusted."
        if not state.ended:
            return f"is unfinished. `agentctl kill {pid}` ends it."
        if has_owner(self._journal, pid, state.owner):
            return "is still stopping."
        if state.ended not in OVER and not self._kill_failed:
            return "has failed, and can be resumed. --kill-failed ends it for good."
        if waiting := approvals.waiting(state, orphaned=True):
            return f"has step {waiting[0].number} waiting for a person. See `agentctl approvals`."
        return None

    def windows(self, chain: Chain) -> list[str]:
        """Those that reach back to these records, and so were asked whether they count any."""
        judged = [leaf for _, leaf in chain if "verdict" in leaf]
        ops = {op for leaf in judged for op in tracking.ops_of(leaf)}
        age = self._journal.now - max((leaf["time"] for leaf in judged), default=0)
        every = (over for counters in self._counters.values() for over in counters.about(ops))
        return sorted({over.id for over in every if over.per > age})

    def _by_window(self, chain: Chain) -> str | None:
        journal, until = self._journal, 0
        for counters in self._counters.values():
            for at, leaf in chain:
                if leaf["time"] + counters.longest > max(until, journal.now):
                    added = tracking.counted(journal, counters, self._origin, at, leaf, None)
                    until = max([until, *(when + counters.pers[id] for when, id, _, _ in added)])
        if until <= journal.now:
            return None
        when = time.strftime("%F %T", time.gmtime(-(-until // 1000)))
        return f"has a call that an `over` rule counts until {when} UTC."


def _may_wait(parent: State) -> bool:
    """For its child's result, or files."""
    return parent.ended not in OVER and not _is_token(parent)
