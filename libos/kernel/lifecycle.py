"""Starting a process, taking hold of it and letting go."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

from libos.audit.records import Leaf
from libos.audit.values import canonical, freeze, thaw
from libos.capabilities.budget import parse_budget
from libos.capabilities.grants import Grant
from libos.errors import BadInput, Diverged, LibosError, Stopped
from libos.kernel import failures, spares
from libos.kernel.enclosure import check_present
from libos.kernel.journal import Journal
from libos.kernel.judge import Authority
from libos.kernel.labels import carries
from libos.kernel.people import who
from libos.kernel.protected import Protected
from libos.kernel.recorded import Recorded
from libos.kernel.review import relabel
from libos.kernel.run import Run
from libos.kernel.state import OVER, State
from libos.kernel.tape import Tape
from libos.kernel.tools import HostTool, simplify
from libos.kernel.tracking import origin_of
from libos.policy.policy import Policy
from libos.policy.situation import Situation

log = logging.getLogger("libos")
Specs = Sequence[Mapping[str, Any]]


class Busy(BadInput):
    """The process has an owner that is alive."""


def check_grants(specs: Specs, first: int = 1, now: int = 0) -> dict[str, Grant]:
    if isinstance(specs, str | Mapping):
        raise BadInput("grants: expected a list, such as [{op: tool, target: pay}].")
    return {f"g{n}": Grant.parse(spec, f"g{n}", now) for n, spec in enumerate(specs, first)}


def check_context(context: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(context or {}, Mapping) or not all(type(k) is str for k in context or ()):
        raise BadInput("context: expected a mapping with text keys, such as {'tenant': 'acme'}.")
    return dict(thaw(freeze(dict(context or {}), "context")))


def check_goal(goal: str) -> str:
    if not isinstance(goal, str):
        raise BadInput(f"A goal is text, not {type(goal).__name__}.")
    return failures.printable(goal)


def check_workspace(folder: str | os.PathLike[str]) -> str:
    if not os.path.isdir(folder):
        raise BadInput(f"The workspace {os.fspath(folder)} is not a folder.")
    return os.path.realpath(folder)


def aliases(folder: str | os.PathLike[str] | None) -> list[str]:
    """The workspace's name as it was given or as the shell has it, if that is through a link."""
    named = os.path.normpath(os.path.join(os.environ.get("PWD", ""), folder or "."))
    real = os.path.realpath(folder or ".")
    return [named] if named != real == os.path.realpath(named) and os.path.isabs(named) else []


def check_cwd(path: str) -> str:
    if (path := os.path.normpath(path)).partition("/")[0] in ("", ".."):
        raise BadInput("cwd must be a relative path that stays inside the workspace.")
    return path


def default_model(spec: Leaf) -> str:
    if spec["image"] and spec["image"]["model"]:
        return str(spec["image"]["model"])
    named = [grant.get("target") for grant in spec["grants"] if grant["op"] == "model"]
    if len(named) == 1 and isinstance(named[0], str) and "*" not in named[0]:
        return named[0]
    raise BadInput('Name the model, and grant it: proc.model(messages, model="openai:NAME").')


@contextmanager
def prepared(journal: Journal, spec: Leaf, policy: Policy) -> Iterator[tuple[Leaf, bytes]]:
    """A start record, to commit within the block. Its snapshot is of the readable files only."""
    now = int(journal.clock() * 1000)
    grants = check_grants(spec["grants"], now=now)
    leaf: Leaf = {"kind": "start", "grants": list(grants), "policy": policy.digest}
    leaf |= {"budget": parse_budget(spec["budget"]), "charges": {"processes": 1}}
    leaf |= {"rest": "ready"} if spec.get("detached") else {}
    spec = {**spec, "policy": policy.path and str(policy.path), "born": time.time_ns()}
    spec["user"] = who(None)
    payload = freeze(spec, "The process")
    secrets = check_present(spec["enclosure"])
    with ExitStack() as held:
        if spec["workspace"]:
            from libos.memory.private import pinned
            from libos.memory.snapshot import snapshot

            folder = Path(spec["workspace"])
            protected = Protected(folder, [journal.store.root, *secrets.files], ())
            best = Situation(origin_of("", "", spec).actor, assume=False)
            reader = Authority(grants, {}, (), protected, policy, spec["context"], now, best)
            held.enter_context(pinned(journal.store))
            leaf["tree"] = snapshot(journal.store, folder, reader.hides, reader.view("snapshot"))
        yield leaf, payload


# Inside a job


def start(journal: Journal, record: tuple[Leaf, bytes], policy: Policy) -> State:
    keep_policy(journal, policy)
    state = journal.create({**record[0]}, record[1])
    log.debug("started", extra={"pid": state.pid})
    return state


def keep_policy(journal: Journal, policy: Policy) -> None:
    if journal.store.missing_blobs([policy.digest]):
        journal.store.put_blobs({policy.digest: policy.text.encode()})


def has_owner(journal: Journal, pid: str, owner: str | None) -> bool:
    if owner is not None and owner == journal.owners.mine:
        return journal.owns(pid)
    return journal.owners.alive(owner)


def claim(journal: Journal, state: State, run: Run, top: bool) -> None:
    """Become the owner. From the `top`, the program first gets its recorded results again."""
    if state.ended in OVER:
        raise BadInput(
            f"Process {state.pid} is {state.ended}, so it can't go on. "
            f"`agentctl fork {state.pid} --at STEP` starts another from one of its steps."
        )
    if has_owner(journal, state.pid, state.owner):
        raise Busy(f"Process {state.pid} is already running. `agentctl wait {state.pid}` waits.")
    if state.owner and state.owner != journal.owners.mine:
        journal.owners.bury(state.owner)
    path = run.policy.path and str(run.policy.path)
    if run.policy.digest != state.policy_digest:
        untried = state.paused == "fork" and "replaced" in state.records.leaf(state.first)
        if untried and not (path and path == state.policy_path):
            raise BadInput(
                f"Process {state.pid} was forked to try a policy, which another would override. "
                "Resume it without --policy, or from a Kernel that has no policy of its own."
            )
        keep_policy(journal, run.policy)
        relabel(journal, state, run.policy)
    run.epoch = state.epoch + 1
    leaf = {"kind": "own", "owner": journal.owners.enrol(), "epoch": run.epoch}
    leaf |= {"policy": run.policy.digest} | ({"top": 1} if top else {})
    specs = None if run.ceiling is None else [grant.spec for grant in run.ceiling]
    news = path != state.policy_path or specs is not None
    failed = state.ended
    journal.append(state, leaf, freeze({"policy": path, "ceiling": specs}) if news else None)
    if failed:
        tell_parent(journal, state)
    run.unclaimed = {*state.open}
    if top and state.steps:
        run.scope.tape = Tape(
            state, [step for step in state.steps[state.since :] if not step.parent]
        )
    if top and state.since:
        run.goal = Recorded(state, state.steps[state.since - 1]).args["state"]
    journal.watch(state.pid, run.changed)
    log.debug("owned", extra={"pid": state.pid, "epoch": run.epoch, "steps": len(state.steps)})


def ceiling(state: State, specs: Specs | None) -> list[Grant] | None:
    """Grants given on attaching again can narrow those from the start, and never widen them."""
    if specs is None or list(specs) == state.spec["grants"]:
        return None
    check_grants(specs)
    ids = ["c" + sha256(canonical(spec)).hexdigest()[:8] for spec in specs]
    return [Grant.parse(spec, id, state.started) for spec, id in zip(specs, ids, strict=True)]


def grant(journal: Journal, state: State, specs: Specs, budget: Leaf, by: str) -> list[str]:
    grants = check_grants(specs, journal.account(state).ledger.grants + 1)
    leaf = {"kind": "grant", "grants": list(grants), "budget": parse_budget(budget)}
    journal.append(state, leaf, freeze({"grants": list(specs), "by": by}))
    journal.make_durable()
    return list(grants)


def add_goal(journal: Journal, state: State, goal: str) -> None:
    """More of the user's own words, unless they are the latest that it has."""
    if goal and goal != (state.records.read(state.goal)[1] if state.goal else state.spec["goal"]):
        journal.append(state, {"kind": "goal"}, freeze(goal))


def bury(journal: Journal, state: State) -> None:
    """Put on record that the owner has died, if it has."""
    if state.owner and not has_owner(journal, state.pid, state.owner):
        journal.append(state, {"kind": "release", **_resting(state, "ready")})


def is_schedulable(state: State) -> bool:
    """A command that had a terminal runs again only when someone resumes it."""
    image = state.spec["image"]
    return bool(image and (not image["command"] or state.parent or state.spec.get("detached")))


def _resting(state: State, how: str | None) -> Leaf:
    return {"rest": how} if how and is_schedulable(state) else {}


def tell_parent(journal: Journal, state: State) -> None:
    """That it has ended, or that it runs again after it failed."""
    if state.parent and (parent := journal.state(state.parent)).ended not in OVER:
        end = {"as": state.ended, "at": state.ending, **carries(state)} if state.ended else {}
        end |= {"bound": state.first} if "quarantine" in state.spec and not state.source else {}
        journal.append(parent, {"kind": "child", "child": state.pid, **end})


# Outside a job


def add_tool(run: Run, tool: HostTool) -> None:
    """Where grants were left out, a guarded function is granted as a listed tool is, once."""
    known = run.tools.setdefault(tool.name, tool).function
    if known != tool.function:
        raise BadInput(f"Two tools are named {tool.name}. Rename one: @libos.tool(name=...).")
    spec = {"op": "tool", "target": tool.name}

    def job(_: None) -> None:
        state = run.state()
        if not (state.restrictions or any(each.spec == spec for each in state.grants.values())):
            grant(run.journal, state, [spec], {}, "guard")

    if run.spec["grants_left_out"] and run.ceiling is None and not run.replaying:
        run.journal.write(job)


def ending(run: Run, result: Any, error: BaseException | None) -> tuple[Leaf, Leaf]:
    """How a program's end goes on record: the leaf's fields, and the payload."""
    tape = run.scope.tape
    if error is None and tape and not run.stopped:
        error = run.journal.read(lambda _: tape.leftover())
    if isinstance(run.stopped, Diverged):  # even if the program swallowed it
        error = run.stopped
    if isinstance(error, Diverged):
        return {"as": "paused"}, {"error": str(error)}
    if error is None:
        try:
            return {"as": "done"}, {"result": thaw(freeze(result, "The result", simplify))}
        except LibosError as unrecordable:
            error = unrecordable
    cause = _first_cause(error)
    message = failures.printable(str(error)) if isinstance(error, LibosError) else None
    said = {"error": message or failures.summary(error)}
    return {"as": "failed"} | ({"step": cause.step} if cause else {}), said


def _first_cause(error: BaseException) -> LibosError | None:
    """The error from the gate that this one is, holds or was raised from."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop(0)
        if isinstance(error, LibosError) and error.step:
            return error
        seen.add(id(error))
        inner = [*getattr(error, "exceptions", ()), error.__cause__ or error.__context__]
        pending += [e for e in inner if isinstance(e, BaseException) and id(e) not in seen]
    return None


def release(run: Run, fields: Leaf | None = None, said: Leaf | None = None) -> None:
    """Let go of the process. With no `fields` it is left to be taken up again."""
    try:
        run.journal.write(releasing(run, fields, said))
    finally:
        run.journal.unwatch(run.pid, run.changed)


def releasing(run: Run, fields: Leaf | None, said: Leaf | None) -> Callable[[None], State]:
    """The job of a release. Whatever comes of it, the caller then stops watching the process."""
    journal = run.journal
    run.stop(Stopped(f"Process {run.pid} is no longer attached. Attach it again."))

    def job(_: None) -> State:
        state = journal.state(run.pid)
        if state.epoch == run.epoch and state.owner and state.owner == journal.owners.mine:
            leaf, ended = {"kind": "release", **(fields or _resting(state, run.rest))}, state.ended
            journal.append(state, leaf, run.discreet(freeze(said)) if said else None)
            if state.ended != ended:
                tell_parent(journal, state)
            log.debug("released", extra={"pid": run.pid, **(fields or {})})
        return state

    run.released = True
    spares.dismiss(run)
    return job
