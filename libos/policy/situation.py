"""All that a rule can ask about, besides the action."""

from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from libos.policy.past import Past
    from libos.policy.windows import Window

NOTHING: Mapping[Any, Any] = MappingProxyType({})
Scores = Mapping[str, list[int]]
"""By the policy that keeps it: when a risk score last rose, and to how many thousandths."""


class Actor(NamedTuple):
    """Who acts. None of it changes during a run."""

    process: str = ""  # a fork counts as its source
    tree: str = ""  # the first process of its family
    images: tuple[str, ...] = ()  # the operator's image that it acts as, then every name above it
    context: Mapping[str, Any] = NOTHING


class Situation:
    """For one call, as `pending` and `risk` take in that call's own actions."""

    __slots__ = (
        *("actor", "again", "assume", "labels", "past", "pending", "risk", "score", "windows"),
    )

    def __init__(
        self,
        actor: Actor,
        labels: frozenset[str] = frozenset(),
        past: "Past | None" = None,
        windows: Mapping[str, "Window"] = NOTHING,
        risk: Scores = NOTHING,
        again: int = 0,
        assume: bool | None = None,
    ) -> None:
        self.actor, self.labels, self.past = actor, labels, past
        self.windows, self.risk = windows, risk
        self.again = again  # if this step has been admitted before, when it first was
        self.assume = assume  # True for the worst that any history could bring, False for the best
        self.pending: Mapping[tuple[str, Hashable], int] = NOTHING
        self.score = 0.0  # the risk, under the policy that is deciding

    def fresh(self) -> "Situation":
        return Situation(self.actor, self.labels, self.past, self.windows, self.risk, self.again)


Facts = tuple[str, str, Mapping[str, Any], Mapping[str, Any], int, Situation]
"""The op, the target, the arguments, the context, the time in milliseconds, and the rest."""
Test = Callable[[Facts], bool]

NOBODY = Actor()
