"""The verdict on a call: capability table, then policy, then budget. It does no I/O of its own."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

from libos.capabilities.action import Action
from libos.capabilities.budget import Account
from libos.capabilities.grants import Grant, find
from libos.capabilities.hosts import naming
from libos.errors import BudgetExceeded, Denied
from libos.kernel.protected import Protected
from libos.policy.policy import Policy

# Rules of the kernel's own, which no policy can disable.
FORK, TWIN = "fork-rehearsal", "unknown-outcome"
REASONS = {
    FORK: "This is a fork, so its external effects need approval. Fork with --live to skip that.",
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
    ceiling: list[Grant] | None  # narrows the first `ceiling_over` grants, for this owner
    ceiling_over: int
    used: Mapping[str, int]
    revoked: Container[str]
    protected: Protected
    policy: Policy
    context: Mapping[str, Any]
    now: int

    def rule(self, action: Action, folder: bool = False) -> Ruling:
        grants, ceiling, ceiling_over, used, revoked, protected, policy, context, now = self
        if refusal := protected.refusal(action):
            return Ruling("deny", [refusal[0]], refusal[1], "kernel")
        named = action.op == "net" and self.names(action)
        held: Iterable[Grant] = grants.values()
        if named:  # it is the grant that names the host whose use is spent
            held, ceiling = naming(held, action.target), ceiling and naming(ceiling, action.target)
        grant = find(held, action, now, used, revoked, folder)
        if isinstance(grant, str):
            return Ruling("deny", [], grant, "grant")
        uses: tuple[str, ...] = () if grant.uses is None else (grant.id,)
        if ceiling is not None and int(grant.id[1:]) <= ceiling_over:
            if isinstance(grant := find(ceiling, action, now, used, (), folder), str):
                return Ruling("deny", [], grant, "grant")
            uses += () if grant.uses is None else (grant.id,)
        verdict, rules, reason = policy.decide(action, context, now=now, folder=folder, named=named)
        return Ruling(verdict, rules, reason, "policy", uses)

    def names(self, action: Action) -> bool:
        """Whether a `net` action is within a live grant that spells out its host."""
        url, now, used = action.target, self.now, self.used
        grant = find(naming(self.grants.values(), url), action, now, used, self.revoked)
        if isinstance(grant, str):
            return False
        if self.ceiling is None or int(grant.id[1:]) > self.ceiling_over:
            return True
        return not isinstance(find(naming(self.ceiling, url), action, now, used, ()), str)

    def reading(self, path: str, folder: bool = False) -> Ruling:
        return self.rule(Action("fs.read", path, {"do": "list" if folder else "read"}), folder)

    def hides(self, path: str, folder: bool) -> bool:
        return self.reading(path, folder).verdict == "deny"

    def frozen(self) -> "Authority":
        """A copy for use outside the log's lock."""
        revoked = {id for id in self.grants if id in self.revoked}
        return self._replace(grants={**self.grants}, used={**self.used}, revoked=revoked)


def combine(actions: list[Action], rule: Callable[[Action], Ruling]) -> Ruling:
    """One ruling for a call of several actions, such as a move: the strictest."""
    rulings = []
    for action in actions:
        ruling = rule(action)
        if ruling.verdict == "deny":
            where = "" if action is actions[0] else f" It needs {action.op} on {action.target!r}."
            return ruling._replace(reason=ruling.reason + where)
        rulings.append(ruling)
    deciding = [ruling for ruling in rulings if ruling.verdict == "defer"] or rulings
    rules = dict.fromkeys(id for ruling in deciding for id in ruling.rules)
    uses = dict.fromkeys(id for ruling in rulings for id in ruling.uses)
    return deciding[0]._replace(rules=list(rules), uses=tuple(uses))


def defer(ruling: Ruling, rule: str) -> Ruling:
    rules, reason = (ruling.rules, ruling.reason) if ruling.verdict == "defer" else ([], "")
    reason = f"{reason} {REASONS[rule]}".lstrip()
    return ruling._replace(verdict="defer", rules=[*rules, rule], reason=reason)


def over_budget(account: Account, op: str) -> Ruling | None:
    if op == "model" and "usd" in account.budget:
        reason = "libos knows no price for this model, so it can't run under a `usd` budget."
        return Ruling("deny", [], f"{reason} Use a `tokens` budget.", "budget")
    for name in ("calls", "tokens") if op == "model" else ("calls",):
        if account.exhausted(name):
            reason = (
                f"The budget of {account.budget[name]} {name} is spent. An operator can raise it: "
                f"`agentctl grant PID --budget {name}=N`."
            )
            return Ruling("deny", [], reason, "budget")
    return None


def refusal(ruling: Ruling) -> Denied:
    return (BudgetExceeded if ruling.by == "budget" else Denied)(ruling.reason, ruling.rules)
