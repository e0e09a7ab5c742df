"""The Claude Agent SDK's one hook: Claude Code's events, with turns and with stand-ins."""

import asyncio
import logging
import threading
from collections.abc import Container, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.adapters import core, hold
from libos.adapters.arguments import digest
from libos.adapters.claude import replays, stand_ins
from libos.adapters.claude.calls import Calls, Event, Reply, decision
from libos.adapters.claude.files import Site, Use
from libos.adapters.claude.holds import Held, Holds, Named
from libos.adapters.claude.stand_ins import StandIn, said
from libos.adapters.ledger import Ledger
from libos.adapters.turns import Turn
from libos.audit.values import freeze
from libos.errors import BadInput, Deferred, LibosError
from libos.kernel import lending
from libos.kernel.history import LENT, READ
from libos.kernel.lending import Loan

if TYPE_CHECKING:
    from libos.adapters.claude.models import Models

POLL_SECONDS = 0.1
Answer = tuple[Reply, Loan | None]
"""The reply, and the call that waits for a person if there is one."""
_SETTLED = Loan("", 0, "ok")  # for a use whose outcome is on record
log = logging.getLogger("libos")


@dataclass
class Terms:
    """What `govern` was given."""

    sessions: core.Sessions
    site: Site
    effects: Mapping[str, str]
    sandboxed: Mapping[str, Any]
    agents: Container[str]
    waits: bool
    records: bool


@dataclass
class _Talk:
    """One of Claude's sessions."""

    named: Named
    turn: Turn | None = None
    unheard: bool = False
    """Its turn has begun, but has asked the relay nothing."""
    uses: dict[str, Loan] = field(default_factory=dict)
    """The loan of each use of a tool, until its batch ends. It spares searching the log."""


class Gate:
    models: "Models | None" = None  # the relay, which serves for as long as this refers to it

    def __init__(self, terms: Terms) -> None:
        self._terms, self._holds = terms, Holds(terms.sessions)
        self._talks: dict[str, _Talk] = {}  # the latest last. No event says that a run is over.
        self._lock = threading.Lock()

    def asking(self, session: str) -> AbstractContextManager[Held]:
        """For a model call. Only a hook's event can tell which conversation that is of."""
        with self._lock:
            if not (talk := self._talks.get(session)):
                raise BadInput("This request is of no run that these options have started.")
        talk.unheard = False
        return self._holds.using(talk.named)

    async def __call__(self, event: Event, *_: object) -> Reply:
        talk = self._talk_of(event)
        if self.models and not talk.turn:
            self.models.serve()
        while True:
            try:
                answer = self._at_once(talk, event)
                reply, waiting = answer or await asyncio.to_thread(self._hold, talk, event)
            except Exception as error:
                return _failed(event, f"libos failed, so this is blocked. {error}", talk.unheard)
            if not waiting:
                return reply
            if not self._terms.waits:
                return _stopped(reply["hookSpecificOutput"]["permissionDecisionReason"])
            while await asyncio.to_thread(self._still_waits, waiting):
                await asyncio.sleep(POLL_SECONDS)

    def _talk_of(self, event: Event) -> _Talk:
        session, named = event["session_id"], hold.given() or (event["session_id"], None)
        with self._lock:
            talk = self._talks.pop(session) if session in self._talks else _Talk(named)
            self._talks[session] = talk
            if len(self._talks) > limits.CLAUDE_KNOWN_SESSIONS:
                del self._talks[next(iter(self._talks))]
        talk.named = named
        return talk

    def _still_waits(self, loan: Loan) -> bool:
        """Without attaching, which would add records."""
        kernel = self._terms.sessions.kernel
        if loan.request:
            return bool(lending.look(kernel, loan.pid, loan.step).request)
        return kernel.show(loan.pid).state == "paused"

    def _at_once(self, talk: _Talk, event: Event) -> Answer | None:
        """A hop to a thread costs more than a call does, so what can't be slow stays here."""
        name, waiting = event["hook_event_name"], stand_ins.of_run.get({})
        if name == "PostToolBatch":
            settled = True
            for call in event["tool_calls"]:
                use = Calls.id_of(event, call)
                waiting.pop(call["tool_use_id"], None)
                settled &= talk.uses.pop(use, None) is _SETTLED
            return ({}, None) if settled else None
        if name in ("PreToolUse", "Stop") and talk.unheard and "agent_id" not in event:
            raise BadInput(
                "Claude Code's model calls go past libos. Take ANTHROPIC_BASE_URL and any "
                "cloud provider out of its settings, or give govern() record=False."
            )
        if name.startswith("Post") and (stand_in := waiting.pop(event["tool_use_id"], None)):
            talk.uses[Calls.id_of(event, event)] = _SETTLED
            return (
                {"continue_": False, "stopReason": stand_in.stops} if stand_in.stops else {}
            ), None
        if not event.get("tool_name", "").startswith("mcp__"):  # any other may search folders
            return None
        return self._holds.if_ready(talk.named, lambda held: self._answer(talk, event, held))

    def _hold(self, talk: _Talk, event: Event) -> Answer:
        with self._holds.using(talk.named) as held:
            if held.proc.run.replaying:  # where one call waits for another's turn
                return self._replay(talk, event, held), None
            if not isinstance(talk.named, tuple):
                raise BadInput("The Claude Agent SDK runs `within` only a replay's process.")
            with held.lock:
                return self._answer(talk, event, held)

    def _answer(self, talk: _Talk, event: Event, held: Held) -> Answer:
        calls = _Calls(self._terms, talk, event, held)
        self._follow_turn(talk, calls, held)
        if self._is_sandboxed(talk, event):
            return {}, None
        reply = calls.answer()
        if talk.turn and calls.waiting:
            talk.turn.pause(calls.waiting.key or "/", None)
            talk.turn.paused = not self._terms.waits
        held.over |= bool(calls.waiting)
        return reply, calls.waiting

    def _replay(self, talk: _Talk, event: Event, held: Held) -> Reply:
        terms = self._terms
        if not terms.records:
            raise BadInput("A run with record=False can't be replayed.")
        self._follow_turn(talk, _Calls(terms, talk, event, held), held)
        if event["hook_event_name"] != "PreToolUse":
            return {}
        key, stopped = replays.meet(held.proc, event["tool_use_id"], terms.waits)
        if stopped:
            if talk.turn:
                talk.turn.pause(key or "/", None)
            return _stopped("This is a replay, and here its record waited for a person.")
        if self._is_sandboxed(talk, event):
            return {}
        return replays.answer(held.proc, key, event, terms.agents)

    def _follow_turn(self, talk: _Talk, calls: Calls, held: Held) -> None:
        name, turn = calls.event["hook_event_name"], talk.turn
        if name == "UserPromptSubmit" and (not turn or calls.goal):
            talk.unheard |= self._terms.records and (not turn or turn.paused)
            talk.turn = Turn.begin(Ledger(held.proc), digest(calls.event["prompt"], None))
        elif name == "Stop":
            talk.turn, held.over = None, True
            if turn and not turn.paused:
                turn.proc = held.proc
                turn.finish()

    def _is_sandboxed(self, talk: _Talk, event: Event) -> bool:
        """If so it gets a stand-in, and passes the gate as it runs, as the op that it is."""
        tool = self._terms.sandboxed.get(event.get("tool_name", ""))
        if tool and event["hook_event_name"] == "PreToolUse":
            stand_in = stand_ins.of_run.get()[id := event["tool_use_id"]] = StandIn(dict)
            stand_in.answer = partial(self._perform, talk, stand_in, id, tool)
        return bool(tool)

    def _perform(self, talk: _Talk, stand_in: StandIn, id: str, tool: Any, args: Any) -> Any:
        turn = talk.turn
        try:
            with self._holds.using(talk.named) as held:
                # A sub-agent in the background may outlast its turn.
                mine = turn or Turn.begin(Ledger(held.proc), digest(id))
                mine.proc = held.proc
                result = mine.call_sync(tool.__name__, args, tool, id=id, declared=tool)
                if not turn:
                    mine.finish()
                return said(result)
        except core.REFUSED as error:
            return said(core.explain(error), True)
        except LibosError as error:  # no error, as only the hook after a success can stop the run
            why = "This waits for a person." if isinstance(error, Deferred) else "libos failed."
            stand_in.stops = f"{why} {error}"
            if turn:
                turn.paused = True
            return said(stand_in.stops)


def _stopped(why: str) -> Reply:
    """Not the SDK's own "defer": among several calls, it is ignored and the tool runs."""
    return decision("deny", why) | {"continue_": False, "stopReason": why}


def _failed(event: Event, why: str, unbudgeted: bool) -> Reply:
    """A call is refused. After any other event the run stops, as its record is not whole."""
    log.error("%s", why)
    reply: Reply = {"continue_": False, "stopReason": why}
    if event["hook_event_name"] == "PreToolUse":
        return _stopped(why) if unbudgeted else decision("deny", why)
    if (event["hook_event_name"], event.get("tool_name")) == ("PostToolUse", "Glob"):
        nothing = {"filenames": [], "numFiles": 0, "durationMs": 0, "truncated": True}
        reply["hookSpecificOutput"] = {"hookEventName": "PostToolUse", "updatedToolOutput": nothing}
    return reply


class _Calls(Calls):
    """A turn that never finished is taken up again, and what it did is not done twice."""

    def __init__(self, terms: Terms, talk: _Talk, event: Event, held: Held) -> None:
        super().__init__(terms.sessions, terms.site, event)
        self._effects, self._talk, self._held = terms.effects, talk, held
        self.proc, self.pid = held.proc, held.proc.run.pid

    def before(self) -> Reply:
        if self._held.keys:
            self.keys, self._held.keys = self._held.keys, None
        reply = super().before()
        if self.lent and self.lent.key and self.lent.key not in self.keys.steps:  # a new step
            self.keys.add(self.lent.key, self.lent.step)
            self._held.keys = self.keys
        if self.lent:
            self._talk.uses[self.use] = self.lent
        return reply

    def after(self) -> Reply:
        self.lent = self._talk.uses.pop(self.use, None)
        reply = super().after()
        self._talk.uses[self.use] = _SETTLED
        return reply

    def refuse(self, loan: Loan) -> Reply:
        given = loan.status == "ok" and stand_ins.give(self.event, loan.result)
        return given or super().refuse(loan)

    def key_for(self, use: Use, action: str) -> tuple[str, bool]:
        if use.action.op == "tool":
            use.effect = self._effects.get(use.action.target, use.effect)
        held, earlier = super().key_for(use, action)
        if not (turn := self._talk.turn) or use.effect == READ:
            return held, earlier
        key = turn.key(action, self.use, str(len(self.keys.steps)))
        if key not in self.keys.steps:
            return (held, True) if earlier else (key, False)
        self.proc.run.journal.write(self._doubt, self.keys.steps[key])
        return key, True

    def _doubt(self, number: int) -> None:
        run = self.proc.run
        if run.state().steps[number - 1].status is LENT:
            why = freeze("The run that was to perform it has not reported.")
            run.journal.append(run.state(), {"kind": "interrupt", "step": number}, why)
