"""An agent's conversations, each of which is a session."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from libos import limits
from libos.documents import unknown
from libos.errors import BadInput, Stopped
from libos.kernel import index, lifecycle, policies, settings
from libos.kernel.attached import TURN_SECONDS, Attached
from libos.kernel.kernel import Kernel
from libos.policy.policy import Policy

if TYPE_CHECKING:
    from libos.adapters.hold import Hold

Context = Mapping[str, Any]
OPS = ("fs.read", "fs.write", "code", "exec")
"""Those of the sandboxed tools."""
_OPTIONS = {"name", "context", "on_defer", "grants", "budget", "workspace", "tools", "watch"}
_OPTIONS |= {*settings.KEYS, *settings.Settings.__annotations__}


def _kernel_for(policy: policies.Source) -> Kernel:
    """A server may govern a new agent for each request, and must not open the store for each."""
    if not isinstance(policy, Policy | str | os.PathLike | None):
        raise BadInput(
            f"The policy is a path, a libos.Policy or a libos.Kernel, not {policy!r:.80}."
        )
    kernel = Kernel(policy)
    source: Any = (policy.digest, policy.path) if isinstance(policy, Policy) else kernel._policy
    return _slot(kernel.place, source).setdefault("kernel", kernel)


@lru_cache(maxsize=32)
def _slot(*_: object) -> dict[str, Kernel]:
    """For each of the stores and policies that were used last."""
    return {}


class Sessions:
    """`context` may be a function of the conversation's id. `options` are those of `attach`."""

    def __init__(
        self,
        policy: policies.Source | Kernel = None,
        *,
        name: str = "chat",
        context: Context | Callable[[str], Context] | None = None,
        on_defer: Literal["raise", "wait"] = "raise",
        **options: Any,
    ) -> None:
        self.kernel = policy if isinstance(policy, Kernel) else _kernel_for(policy)
        if ":" in name:
            raise BadInput(f"A session is named NAME:ID, so the name {name!r} can't have a colon.")
        if not callable(context):
            lifecycle.check_context(context)
        for option in options.keys() - _OPTIONS:
            raise BadInput(unknown("option", option, sorted(_OPTIONS)))
        self._name, self._context, self._given = name, context, options
        ops = ("tool", "model", *(OPS if options.get("workspace") else ["code"]))
        self._options = {"grants": [{"op": op} for op in ops], "on_defer": on_defer, **options}

    def turn(
        self,
        conversation: object = None,
        *,
        goal: str = "",
        after: Any = None,
        resumed: bool | str = False,
        context: Context | None = None,
    ) -> "Hold":
        """One run of the agent. Inside another, it is a sub-agent's, and joins that one's session.

        `goal` is the user's new message, and nothing else. With `after`, which is plain data such
        as the length of the history before it, it names the turn. A turn that never finished is
        taken up again, and what it did is not done twice. `resumed` says that the framework goes
        on in mid-turn: that of this `goal` and `after`, with neither the latest, or that whose
        `prefix` it is.
        """
        from libos.adapters.hold import Hold  # Claude Code's hook has no turns, and starts often

        return Hold(self, conversation, context, goal, after, resumed)

    def check_inside(self, outer: "Sessions") -> None:
        """A sub-agent is judged as its caller is, so terms of its own would be passed over."""
        theirs = outer._terms()
        for name, value in self._terms().items():
            if value and value != theirs[name]:
                raise BadInput(
                    f"This agent runs inside another, whose {name} it must share. Give both the "
                    "same, or leave it out here."
                )

    def _terms(self) -> dict[str, Any]:
        policy = self.kernel._policy
        terms = {name: self._given.get(name) for name in ("grants", "budget", "workspace")}
        return terms | {"policy": getattr(policy, "digest", policy)}

    def name_of(self, id: str) -> str:
        return f"{self._name}:{id}"

    def waits(self, proc: Attached, conversation: object) -> Iterator[float]:
        """The pauses between attempts to get its session from another worker."""
        deadline = time.monotonic() + limits.TURN_WAIT_SECONDS
        while not proc._try_claim():
            if time.monotonic() > deadline:
                why = f"Conversation {conversation} is still in another turn. Try again later."
                raise BadInput(why)
            yield TURN_SECONDS

    def attach(self, conversation: object, context: Context | None) -> Attached:
        id = os.urandom(8).hex() if conversation is None else str(conversation)
        name, journal = self.name_of(id), self.kernel._journal()
        last = journal.read(lambda _: index.listed(journal.store, "name = ?", name))[-1:]
        if last and last[0].state == "killed":  # a new session would have a new budget and no keys
            raise Stopped(f"Conversation {id} was killed, as process {last[0].pid}. Start another.")
        shared = self._context(id) if callable(self._context) else self._context
        context = {**(shared or {}), **(context or {})}
        return self.kernel.attach(name, session=True, context=context, **self._options)
