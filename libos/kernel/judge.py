"""The verdict on a call: capability table, then policy, then budget. It does no I/O of its own."""

from collections.abc import Callable, Container, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from libos.capabilities.action import Action
from libos.capabilities.allowances import show_limit
from libos.capabilities.budget import SCALE
from libos.capabilities.grants import Grant, find
from libos.capabilities.ledger import Account
from libos.capabilities.narrowing import lineage
from libos.errors import BudgetExceeded, Denied
from libos.kernel.protected import Protected
from libos.policy.policy import Policy
from libos.policy.situation import Situation
from libos.policy.verdicts import STRICTNESS

_NEEDS = {"spawn": ("calls", "processes")}

# Rules of the kernel's own, which no policy can disable.
FORK, INVENTED, TWIN = "fork-rehearsal", "fork-invented", "unknown-outcome"
RESTORED = "restored-store"
REASONS = {
    FORK: "This is a fork, so its external effects need approval. Fork with --live to skip that.",
    INVENTED: "This fork's past has an invented result, which the agent and the policy take for "
    "true. This action would be real.",
    RESTORED: "This process was restored from a backup, and may have done this since.",
    TWIN: "An identical call may already have happened: its outcome is unknown.",
}


class Ruling(NamedTuple):
    verdict: str
    rules: list[str]
    reason: str = ""
    by: str = "policy"  # or, for a deny, the check that came before or after it
    uses: tuple[str, ...] = ()


class Authority(NamedTuple):
    """All that a verdict depends on, besides the action."""

    grants: Mapping[str, Grant]
    used: Mapping[str, int]
    revoked: Container[str]
    protected: Protected
    policy: Policy
    context: Mapping[str, Any]
    now: int
    situation: Situation

    def rule(self, action: Action, folder: bool = False) -> Ruling:
        grants, used, revoked, protected, policy, context, now, situation = self
        if refusal := protected.refusal(action):
            return Ruling("deny", [refusal[0]], refusal[1], "kernel")
        named = action.op == "net" and self.names(action)  # then it spends a use of that grant
        grant = find(grants.values(), action, now, used, revoked, folder, named)
        if isinstance(grant, str):
            return Ruling("deny", [], grant, "grant")
        verdict, rules, reason = policy.decide(
            action, context, now=now, folder=folder, named=named, situation=situation
        )
        return Ruling(verdict, rules, reason, "policy", grant.spends)

    def in_turn(self, action: Action, folder: bool = False) -> Ruling:
        """For one of a call's several actions, which counts against those after it."""
        ruling = self.rule(action, folder)
        if self.policy.counters:
            self.policy.counters.hold((*action, self.context, self.now, self.situation))
        return ruling

    def assuming(self, worst: bool) -> "Authority":
        """Under the worst or the best that any history could bring."""
        if self.situation.assume is worst or not self.policy.historic:
            return self
        return self._replace(situation=Situation(self.situation.actor, assume=worst))

    def names(self, action: Action) -> bool:
        """Whether a `net` action is within a live grant that spells out its host."""
        found = find(self.grants.values(), action, self.now, self.used, self.revoked, named=True)
        return not isinstance(found, str)

    def live(self) -> list[Grant]:
        return [grant for grant in self.grants.values() if grant.is_live(self.now, self.revoked)]

    def reading(self, path: str, folder: bool = False) -> Ruling:
        return self.rule(Action("fs.read", path, {"do": "list" if folder else "read"}), folder)

    def hides(self, path: str, folder: bool) -> bool:
        return self.assuming(worst=False).reading(path, folder).verdict == "deny"

    def veils(self, path: str, folder: bool) -> bool:
        """No search or command sees it unless reading it is free, whatever has happened."""
        ruling = self.assuming(worst=True).reading(path, folder)
        return ruling.verdict != "permit" or bool(ruling.uses)

    def reaches(self, op: str) -> bool:
        return any(op in grant.ops for grant in self.live())

    def view(self, purpose: str) -> str:
        """Changes whenever `reading` could rule otherwise, so that its answers can be kept."""
        reading = [grant for grant in self.live() if "fs.read" in grant.ops]
        grants = [
            (g.spec, [*map(len, g.within)], g.uses and self.used.get(g.id, 0))
            if g.is_live(self.now, self.revoked)
            else None
            for g in lineage(reading)
        ]
        clock = self.now if self.policy.uses("now fs.read") else 0
        images = self.situation.actor.images if self.policy.uses("image") else ()
        rest = self.protected.sealed, self.policy.digest, self.context, clock, images
        return ascii((purpose, grants, rest))

    def frozen(self) -> "Authority":
        """A copy for use outside the log's lock."""
        ids = [grant.id for grant in lineage(self.grants.values())]
        used = {id: self.used[id] for id in ids if id in self.used}
        revoked = {id for id in ids if id in self.revoked}
        return self.assuming(worst=True)._replace(
            grants={**self.grants}, used=used, revoked=revoked
        )


def combine(actions: list[Action], rule: Callable[[Action], Ruling], target: str) -> Ruling:
    """One ruling for a call of several actions, such as a move or a pipeline."""
    rulings = []
    for action in actions:
        rulings.append(ruling := rule(action))
        names_it = ruling.by == "policy" and not ruling.rules
        if ruling.verdict != "permit" and action.target != target and not names_it:
            reason = f"{ruling.reason} That is for {action.op} {action.target[:200]!r}."
            rulings[-1] = ruling._replace(reason=reason)
        if ruling.verdict == "deny":
            break
    return merge(rulings)


def merge(rulings: list[Ruling]) -> Ruling:
    """The strictest, with the rules of all that agree with it."""
    verdict = max((each.verdict for each in rulings), key=STRICTNESS.index, default="permit")
    deciding = [each for each in rulings if each.verdict == verdict] or [Ruling("permit", [])]
    rules = dict.fromkeys(id for each in deciding for id in each.rules)
    uses = dict.fromkeys(id for each in rulings for id in each.uses)
    return deciding[0]._replace(rules=list(rules), uses=tuple(uses))


def defer(ruling: Ruling, rule: str) -> Ruling:
    rules, reason = (ruling.rules, ruling.reason) if ruling.verdict == "defer" else ([], "")
    reason = f"{reason} {REASONS[rule]}".lstrip()
    return ruling._replace(verdict="defer", rules=[*rules, rule], reason=reason)


def over_budget(account: Account, op: str) -> Ruling | None:
    for name in _NEEDS.get(op, ("calls",)):
        if spent := shortage(account, name):
            return Ruling("deny", [], spent, "budget")
    return None


def out_of_time(account: Account, now: int) -> Ruling | None:
    for each in account.lineage():
        if "time" in each.budget and now >= each.began + each.budget["time"]:
            total = show_limit("time", each.budget["time"])
            return Ruling("deny", [], _advice(account, each, "time", total, "is spent"), "budget")
    return None


def shortage(account: Account, name: str, amount: int = 1) -> str | None:
    if (short := account.short_of(name, amount)) is None:
        return None
    total, left = short.budget[name], short.budget[name] - short.spent.get(name, 0)
    how = "is spent"
    if left > 0:
        how = f"has {_shown(name, left)} left, and this call needs about {_shown(name, amount)}"
    return _advice(account, short, name, _shown(name, total), how)


def _shown(name: str, amount: int) -> str:
    return str(Decimal(amount) / SCALE[name])


def _advice(account: Account, short: Account, name: str, total: str, how: str) -> str:
    whose = "" if short is account else ", which it shares with the processes above it,"
    return (
        f"The budget of {total} {name}{whose} {how}. An operator can raise it: "
        f"`agentctl grant PID --budget {name}=N`."
    )


def refusal(ruling: Ruling) -> Denied:
    return (BudgetExceeded if ruling.by == "budget" else Denied)(ruling.reason, ruling.rules)
