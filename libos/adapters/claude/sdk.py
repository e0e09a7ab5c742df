"""The Claude Agent SDK: the same hooks as Claude Code's, as callbacks, with turns."""

import asyncio
import dataclasses
import logging
import os
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from libos import limits
from libos.adapters import core
from libos.adapters.claude import replays
from libos.adapters.claude.calls import EVENTS, GRANTS, Calls, Event, Reply, decision
from libos.adapters.claude.files import Files, Site, Use
from libos.adapters.claude.holds import Held, Holds, Named
from libos.adapters.claude.sandbox import Ticket, offered
from libos.adapters.ledger import Ledger
from libos.adapters.paths import authority_of
from libos.adapters.turns import Turn, digest
from libos.audit.values import freeze
from libos.documents import unknown
from libos.errors import BadInput
from libos.kernel import lending
from libos.kernel.history import EXTERNAL, IDEMPOTENT, LENT, READ
from libos.kernel.lending import Loan

if TYPE_CHECKING:
    from claude_agent_sdk import ClaudeAgentOptions

POLL_SECONDS = 0.1
log = logging.getLogger("libos")


def govern(
    options: "ClaudeAgentOptions",
    policy: Any = None,
    *,
    effects: Mapping[str, str] | None = None,
    record: bool = True,
    **more: Any,
) -> "ClaudeAgentOptions":
    """A copy of the options, each of whose sessions is one of libos's. See `Sessions`.

    `effects` has those of MCP tools, by `server/tool`. Any other is external.
    Without `record`, Claude Code's model calls don't pass the gate.
    """
    from claude_agent_sdk import ClaudeAgentOptions, HookMatcher

    from libos.adapters.claude.models import Models

    if not isinstance(options, ClaudeAgentOptions):
        raise BadInput(f"govern() takes ClaudeAgentOptions, not {options!r:.80}.")
    if "bare" in options.extra_args:
        raise core.ungateable("a run with --bare", "it skips hooks")
    if "workspace" in more and options.tools != []:
        raise BadInput("Claude's own tools act on the real folder. A workspace needs tools=[].")
    if "workspace" not in more and not all(it.endswith("__run_python") for it in offered(options)):
        raise BadInput("Every sandboxed tool but run_python needs a workspace. Give govern() one.")
    for effect in {*(effects or {}).values()} - {READ, IDEMPOTENT, EXTERNAL}:
        raise BadInput(unknown("effect", effect, (READ, IDEMPOTENT, EXTERNAL)))
    env = {**os.environ, **options.env, "CLAUDE_CODE_SESSION_ATTENDED": "0"}
    root = os.path.abspath(more.get("workspace") or options.cwd or ".")
    env["CLAUDE_PROJECT_DIR"] = root  # which is what the process's protected paths are relative to
    site = Site(env, tuple(os.path.join(root, folder) for folder in options.add_dirs))
    sessions = core.Sessions(
        policy, **{"grants": [*GRANTS, {"op": "model"}, {"op": "code"}], **more}
    )
    gate: Any = _Gate(sessions, site, effects or {}, more.get("on_defer") == "wait")
    gate.models = Models(env, gate.asking) if record else None
    gate.sandboxed = offered(options)
    ours = HookMatcher(hooks=[gate], timeout=limits.APPROVAL_SECONDS, on_failure="block")
    hooks: Any = {**(options.hooks or {})}
    for name in {*EVENTS, "Stop", "PreCompact"} - {"SessionEnd"}:
        hooks[name] = [*hooks.get(name, ()), ours]
    hidden = {"LIBOS_DATABASE_URL": ""} if env.get("LIBOS_DATABASE_URL") else {}  # from its shell
    relayed = gate.models.variables if record else {}
    return dataclasses.replace(options, hooks=hooks, env=options.env | hidden | relayed)


class _Gate:
    models: object = None  # the relay, which serves for as long as this refers to it
    sandboxed: set[str]

    def __init__(
        self, sessions: core.Sessions, site: Site, effects: Mapping[str, str], waits: bool
    ) -> None:
        self._sessions, self._site, self._effects, self._waits = sessions, site, effects, waits
        self._turns: dict[str, Turn] = {}  # by Claude's session
        self._names: dict[str, Named] = {}  # likewise, with the latest last
        self._unheard: set[str] = set()  # those that have had a prompt, but asked the relay nothing
        self._tickets: WeakKeyDictionary[Turn, dict[str, Ticket]] = WeakKeyDictionary()
        self._holds, self._lock = Holds(sessions), threading.Lock()

    def asking(self, session: str) -> AbstractContextManager[Held]:
        """For a model call. Only a hook's event can tell which conversation that is of."""
        with self._lock:
            if not (named := self._names.get(session)):
                raise BadInput("This request is of no run that these options have started.")
            self._unheard.discard(session)
        return self._holds.using(named)

    def _name(self, event: Event) -> Named:
        session, name = event["session_id"], event["hook_event_name"]
        given = core._given.get()
        named: Named = given.proc if given else core._named.get() or (session, None)
        with self._lock:
            if name == "UserPromptSubmit" and self.models and session not in self._names:
                self._unheard.add(session)
            elif name in ("PreToolUse", "Stop") and session in self._unheard:
                raise BadInput(
                    "Claude Code's model calls go past libos. Take ANTHROPIC_BASE_URL and any "
                    "cloud provider out of its settings, or give govern() record=False."
                )
            self._names.pop(session, None)
            self._names[session] = named
            if len(self._names) > limits.CLAUDE_KNOWN_SESSIONS:
                del self._names[oldest := next(iter(self._names))]
                self._unheard.discard(oldest)
        return named

    async def __call__(self, event: Event, *_: object) -> Reply:
        while True:
            try:
                reply, waiting = await asyncio.to_thread(self._answer, event)
            except Exception as error:
                reply = _failed(event, why := f"libos failed, so this is blocked. {error}")
                if event["session_id"] in self._unheard:  # no budget would end it
                    reply |= {"continue_": False, "stopReason": why}
                return reply
            if not waiting:
                return reply
            if not self._waits:
                # Not the SDK's own "defer": among several calls, it is ignored and the tool runs.
                why = reply["hookSpecificOutput"]["permissionDecisionReason"]
                return decision("deny", why) | {"continue_": False, "stopReason": why}
            while await asyncio.to_thread(self._still_waits, waiting):
                await asyncio.sleep(POLL_SECONDS)

    def _still_waits(self, loan: Loan) -> bool:
        """Without attaching, which would add records."""
        kernel = self._sessions.kernel
        if loan.request:
            return bool(lending.look(kernel, loan.pid, loan.step).request)
        return kernel.show(loan.pid).state == "paused"

    def _answer(self, event: Event) -> tuple[Reply, Loan | None]:
        session, name = event["session_id"], event["hook_event_name"]
        with self._holds.using(named := self._name(event)) as held, ExitStack() as stack:
            replaying = held.proc.run.replaying
            if replaying and not self.models:
                raise BadInput("A run with record=False can't be replayed.")
            if not replaying:  # where one call waits for another's turn
                if not isinstance(named, tuple):
                    raise BadInput("The Claude Agent SDK runs `within` only a replay's process.")
                stack.enter_context(held.lock)
            calls = _Calls(self._sessions, (session, None), self._site, event)
            calls.held, calls.proc, calls.effects = held, held.proc, self._effects
            if name == "UserPromptSubmit" and (calls.goal or session not in self._turns):
                self._turns[session] = Turn.begin(Ledger(calls.proc), digest(event["prompt"], None))
                paused = [id for id, turn in [*self._turns.items()] if turn.paused]
                for id in paused[
                    : -limits.CLAUDE_PAUSED_TURNS
                ]:  # no event says that a stopped run is over
                    self._turns.pop(id, None)
            calls.turn = turn = self._turns.get(session)
            if name == "Stop" and turn and not self._turns.pop(session).paused:
                turn.proc = calls.proc
                turn.finish()
            if event.get("tool_name") in self.sandboxed:
                return self._ticket(event, named, self._turns[session]), None
            if replaying and name == "PreToolUse":
                return replays.refuse(held.proc, calls.id_of(event)), None
            reply = {} if replaying else calls.answer()
            if turn and calls.waiting:
                turn.pause(calls.waiting.key or "/", None)
                turn.paused = not self._waits
            held.over |= name == "Stop" or bool(calls.waiting)
            return reply, calls.waiting

    def _ticket(self, event: Event, named: Named, turn: Turn) -> Reply:
        """A sandboxed tool passes the gate as it runs, as the op that it is."""
        id, tickets = event["tool_use_id"], self._tickets.setdefault(turn, {})
        if event["hook_event_name"] == "PreToolUse":
            tickets[id] = Ticket(partial(self._perform, named, event["session_id"], id))
            given = event["tool_input"] | tickets[id].fields
            return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": given}}
        why = id in tickets and tickets.pop(id).stops
        turn.paused |= bool(why)
        return {"continue_": False, "stopReason": why} if why else {}

    def _perform(self, named: Named, session: str, id: str, tool: Any, args: Any) -> Any:
        with self._holds.using(named) as held:
            turn = self._turns[session]
            turn.proc = held.proc
            return turn.call_sync(tool.__name__, args, tool, id=id, declared=tool)


def _failed(event: Event, why: str) -> Reply:
    """A call is refused. After any other event the run stops, as its record is not whole."""
    log.error("%s", why)
    reply: Reply = {"continue_": False, "stopReason": why}
    if event["hook_event_name"] == "PreToolUse":
        return decision("deny", why)
    if (event["hook_event_name"], event.get("tool_name")) == ("PostToolUse", "Glob"):
        nothing = {"filenames": [], "numFiles": 0, "durationMs": 0, "truncated": True}
        reply["hookSpecificOutput"] = {"hookEventName": "PostToolUse", "updatedToolOutput": nothing}
    return reply


class _Calls(Calls):
    """A turn that never finished is taken up again, and what it did is not done twice."""

    turn: Turn | None
    effects: Mapping[str, str]
    held: Held

    def answer(self) -> Reply:
        """What one event has found out spares the next a search of the log."""
        if "tool_use_id" not in self.event:
            return super().answer()
        use = self.event["session_id"], self.id_of(self.event)
        self.lent = self.held.lent.pop(use, None)
        reply = super().answer()
        if self.lent and self.event["hook_event_name"] == "PreToolUse":
            self.held.lent[use] = self.lent
        return reply

    def files(self) -> Files:
        """No path of an MCP tool's is judged, so the folders need not be looked at again."""
        if not self.event["tool_name"].startswith("mcp__"):
            return super().files()
        if files := self.held.files.get(session := self.event["session_id"]):
            files.authority = authority_of(self.proc.run)
        return files or self.held.files.setdefault(session, super().files())

    def key_for(self, use: Use, action: str) -> tuple[str, bool]:
        if use.action.op == "tool":
            use.effect = self.effects.get(use.action.target, use.effect)
        held, earlier = super().key_for(use, action)
        if not self.turn or use.effect == READ:
            return held, earlier
        key = self.turn.key(action, len(self.keys), self.id_of(self.event))
        if key not in self.keys:
            return (held, True) if earlier else (key, False)
        self.proc.run.journal.write(self._doubt, self.keys[key])
        return key, True

    def _doubt(self, number: int) -> None:
        run = self.proc.run
        if run.state().steps[number - 1].status is LENT:
            why = freeze("The run that was to perform it has not reported.")
            run.journal.append(run.state(), {"kind": "interrupt", "step": number}, why)
