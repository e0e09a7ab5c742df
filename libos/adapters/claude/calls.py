"""A hook's events as the two phases of a lent call."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote
from weakref import WeakKeyDictionary

from libos.adapters.arguments import digest
from libos.adapters.claude import tools
from libos.adapters.claude.files import Files, Site, Use
from libos.adapters.claude.keys import AGAIN, Keys
from libos.adapters.sessions import Sessions
from libos.capabilities.action import Action
from libos.errors import BadInput, Unrecordable
from libos.kernel import approvals, index, lending
from libos.kernel.attached import Attached
from libos.kernel.history import Step
from libos.kernel.lending import Loan
from libos.kernel.people import who
from libos.kernel.recorded import Recorded
from libos.kernel.state import OVER, State

T = TypeVar("T")
Event = Mapping[str, Any]
Reply = dict[str, Any]
GRANTS = [{"op": op} for op in tools.OPS]
EVENTS = (
    "UserPromptSubmit",
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
    "PostToolBatch",
    "SessionEnd",
)
_PROMPTING = ("default", "acceptEdits", "plan")
_SCHEDULING = ("CronCreate", "ScheduleWakeup")
_NOTICE = re.compile(r"<(channel|[a-z]+(-[a-z]+)+)[ >]")  # such as <task-notification>
_REFUSED = '"toolUseResult":"User rejected tool use"'
_quoted = lru_cache(maxsize=64)(partial(quote, safe=":"))
_scheduled: WeakKeyDictionary[State, list[str]] = WeakKeyDictionary()  # a prompt for each step


def check(event: Any) -> None:
    needed = dict.fromkeys(("hook_event_name", "session_id", "cwd"), str)
    if isinstance(event, dict) and "ToolUse" in str(event.get("hook_event_name")):
        needed |= {"tool_name": str, "tool_use_id": str, "tool_input": dict}  # type: ignore[dict-item]
    for name, kind in needed.items():
        if not (isinstance(event, dict) and isinstance(event.get(name), kind)):
            raise BadInput(f"The hook's input is not Claude Code's: it has no valid {name}.")
    if event["hook_event_name"] not in EVENTS:
        raise BadInput(f"This hook serves only {', '.join(EVENTS)}. Install it again.")


def decision(verdict: str, reason: str) -> Reply:
    return _specific("PreToolUse", permissionDecision=verdict, permissionDecisionReason=reason)


def _specific(name: str, **fields: Any) -> Reply:
    return {"hookSpecificOutput": {"hookEventName": name, **fields}}


class Calls:
    """For one event. Its session is held from when `proc` is first needed to the block's end."""

    waiting: Loan | None = None
    """The call that it blocked until a person answers."""
    lent: Loan | None = None
    """The call that it let run, or for the event after a tool, that call if it is known."""

    def __init__(self, sessions: Sessions, site: Site, event: Event) -> None:
        self._sessions, self.kernel, self.site, self.event = sessions, sessions.kernel, site, event
        self.use = self.id_of(event, event) if "tool_use_id" in event else ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "proc" in vars(self):
            self.proc.detach()

    @cached_property
    def proc(self) -> Attached:
        return self._sessions.attach(self.event["session_id"], None).__enter__()

    @cached_property
    def pid(self) -> str:
        """To report on a call takes no hold, which would cost more than the report."""
        journal, name = self.kernel._journal(), self._sessions.name_of(self.event["session_id"])
        if "proc" not in vars(self):
            where = "name = ? AND parent IS NULL"
            for row in journal.read(lambda _: index.listed(journal.store, where, name))[-1:]:
                if row.state not in OVER:
                    return row.pid
        return self.proc.pid

    @cached_property
    def keys(self) -> Keys:
        """With the session held, as another event could add to them."""
        run = self.proc.run
        return run.journal.read(lambda _: Keys.of(run.state()))

    def answer(self) -> Reply:
        match self.event["hook_event_name"]:
            case "PreToolUse":
                return self.before()
            case "PostToolUse" | "PostToolUseFailure":
                return self.after()
            case "PostToolBatch":
                for call in self.event["tool_calls"]:
                    if key := self._key_of(self.id_of(self.event, call), if_open=True):
                        said = _show(call.get("tool_response"))
                        self._drop(key, f"The model was told: {said:.500}")
            case "UserPromptSubmit":
                self._drop_refused()
                self.proc.add_goal(self.goal)
            case "SessionEnd":
                self._drop_refused()
                for key in dict.fromkeys(self._open().values()):
                    self._drop(key, None)
        return {}

    @cached_property
    def goal(self) -> str:
        """Claude Code also submits its own notices, and the prompts that the model scheduled."""

        def is_scheduled(state: State) -> bool:
            given = _scheduled.setdefault(state, [])
            given += [_prompt_of(state, step) for step in state.steps[len(given) :]]
            return any(text in prompt for text in filter(None, given))

        prompt: str = self.event["prompt"]
        return "" if _NOTICE.search(prompt) or self._read(is_scheduled) else prompt

    def key_for(self, use: Use, action: str) -> tuple[str, bool]:
        """The key, and whether it is an earlier use's. An answer is given to one retry."""
        key = self.keys.by_action.get(action)
        if key and key not in self.keys.retried:
            loan = self.look(key)
            held = loan.status in ("approved", "rejected") or loan.request
            if held and loan.status != "unknown" and not self._is_asked(key, loan):
                return key, True
        attended = self.site.env.get("CLAUDE_CODE_SESSION_ATTENDED") == "1"
        asks = attended and self.event.get("permission_mode") in _PROMPTING
        kind = "ask" if asks else "hold"
        return f"{kind}/{action}/{self.use}/{len(self.keys.steps)}", False

    def before(self) -> Reply:
        name, given = self.event["tool_name"], self.event["tool_input"]
        files = None if name.startswith("mcp__") else Files(self.proc, self.site, self.event)
        use = tools.use_of(files, name, given) if files else tools.served(name, given)
        key, earlier = self.key_for(use, action := digest(*use.action))
        outright = files and not use.refusal and tools.is_outright(files, use)
        how = {"effect": use.effect, "folder": use.folder, "refusal": use.refusal}
        loan = lending.lend(self.proc, key, use.action, implied=use.implied, surveyed=True, **how)  # type: ignore[arg-type]
        self.lent = loan if loan.go else None
        if not files:  # one action, whose own verdict tells
            outright = bool(loan.rules) and not loan.by
        if earlier and not loan.request and loan.status != "paused":
            again = self.proc.keyed(f"{AGAIN}{action}/{self.use}/{key}")
            self.proc.sync(again.checkpoint(f"retry {len(self.keys.steps)}"))
        if loan.go and outright and self.event.get("permission_mode") != "plan":
            reply = decision("allow", f"libos: permitted by {', '.join(loan.rules)}.")
        elif loan.go:
            reply = _specific("PreToolUse") if use.input else {}
        elif self._is_asked(key, loan):
            reply = decision("ask", f"libos: {loan.reason}")
        else:
            return self.refuse(loan)
        if files:
            self._label(files, [] if use.folder else [use.action, *use.implied])
        if use.input:
            reply["hookSpecificOutput"]["updatedInput"] = use.input
        return reply

    def refuse(self, loan: Loan) -> Reply:
        return decision("deny", self._why_not(loan))

    def _label(self, files: Files, actions: Sequence[Action]) -> None:
        """With what these may show. It is asked before a command, and after: it can make a file."""
        if any(op == "exec" for op, _, _ in actions):
            marks = files.paths.labels(None, files.exposed())
        else:
            read = (at for op, at, _ in actions if op == "fs.read")
            marks = files.paths.labels({*files.shown, *read})
        if marks:
            journal, leaf = self.proc.run.journal, {"kind": "label", **marks}
            journal.write(lambda _: journal.append(self.proc.run.state(), leaf))

    def _why_not(self, loan: Loan) -> str:
        if loan.request or loan.status == "paused":
            self.waiting = loan
            kind = "unknown" if loan.status == "unknown" else "approval"
            how = approvals.HOW[kind].format(loan.request) if loan.request else ""
            then = "Once they have, make exactly this call again."
            return f"This waits for a person. {loan.reason} Tell the user: {how} {then}"
        if loan.status == "ok":
            return f"This has already run, so it was not repeated. It gave: {_show(loan.result)}"
        return f"{'Error' if loan.status == 'error' else 'Denied'}: {loan.reason}"

    def after(self) -> Reply:
        event, reply = self.event, {}
        if event["tool_name"] == "Glob" and "tool_response" in event:
            files = Files(self.proc, self.site, event)
            found = tools.listed(files, event["tool_response"])
            self._label(files, [])
            event = {**event, "tool_response": found}
            reply = _specific("PostToolUse", updatedToolOutput=found)
        if not (key := self.lent.key if self.lent else self._key_of(self.use)):
            raise BadInput(f"{event['tool_name']} ran, but libos has no record of letting it.")
        loan = self.lent or self.look(key)
        if loan.status in ("deferred", "approved", "rejected", "denied"):
            by = who(self.site.env.get("USER") or None)
            lending.vouch(self.proc, key, by, "Answered in Claude Code.")
        if loan.action and loan.action.op == "exec":
            self._label(Files(self.proc, self.site, event), [loan.action])
        result, error = tools.outcome(loan.action.op if loan.action else "", event)
        try:
            lending.tell(self.kernel, self.pid, key, result, error)
        except Unrecordable as problem:
            lending.tell(self.kernel, self.pid, key, f"It ran. {problem}")
        return reply

    def _drop_refused(self) -> None:
        """No event follows a No at Claude Code's prompt, so only its transcripts tell of one."""
        if not (uses := self._open()) or not (main := self.event.get("transcript_path")):
            return
        inner, refused = Path(main).with_suffix("").rglob("*.jsonl"), set()
        for path in filter(Path.exists, [Path(main), *inner]):
            with path.open(errors="replace") as lines:
                said = "".join(line for line in lines if _REFUSED in line)
            refused |= {_quoted(id) for id in re.findall(r'"tool_use_id":"([^"]+)"', said)}
        for key in {key for use, key in uses.items() if use.partition(":")[2] in refused}:
            self._drop(key, "The user refused it, or stopped it.")

    def _drop(self, key: str, said: str | None) -> None:
        """For a call that Claude Code has given up, with no word of its outcome."""
        loan = self.look(key)
        if self._is_asked(key, loan):
            why = f"It was not approved in Claude Code. {said or ''}"
            lending.withdraw(self.kernel, self.pid, key, why)
        elif said and loan.status == "lent":  # or its report was lost, so limits still count it
            why = f"Claude Code reported no outcome. {said}"
            lending.tell(self.kernel, self.pid, key, error=why)

    def _is_asked(self, key: str, loan: Loan) -> bool:
        """Whether Claude Code's prompt can answer it: it knows nothing of named approvers."""
        if not (key.startswith("ask/") and loan.status == "deferred"):
            return False
        request = self._read(lambda state: approvals.describe(state, state.steps[loan.step - 1]))
        return not request.needs

    def look(self, key: str) -> Loan:
        return lending.look(self.kernel, self.pid, key)

    @staticmethod
    def id_of(event: Event, call: Event) -> str:
        """That of a tool's use, as it stands in a key."""
        return _quoted(f"{event.get('agent_id', '')}:{call['tool_use_id']}")

    def _key_of(self, use: str, if_open: bool = False) -> str | None:
        def job(state: State) -> str | None:
            keys = Keys.of(state)
            key = keys.by_use.get(use)
            return key if key and (not if_open or keys.steps[key] in state.open) else None

        return self._read(job)

    def _open(self) -> dict[str, str]:
        """By the id of each use whose step is open, that step's key."""

        def job(state: State) -> dict[str, str]:
            keys = Keys.of(state)
            uses = [*keys.by_use.items()] if state.open else ()
            return {use: key for use, key in uses if keys.steps[key] in state.open}

        return self._read(job)

    def _read(self, job: Callable[[State], T]) -> T:
        journal, pid = self.kernel._journal(), self.pid
        return journal.read(lambda _: job(journal.state(pid)))


def _show(value: Any) -> str:
    from libos.tools.results import show  # pydantic would add a quarter to each start of the hook

    return show(value)


def _prompt_of(state: State, step: Step) -> str:
    """What that step has scheduled, if anything."""
    if step.op != "tool":
        return ""
    _, name, args = Recorded(state, step).action()
    return str(args.get("prompt") or "").strip() if name in _SCHEDULING else ""
