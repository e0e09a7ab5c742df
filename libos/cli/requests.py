"""What waits for a person, and the answers."""

from collections.abc import Iterable
from typing import Annotated

import libos
from libos.cli.arguments import AnyPid, By, Id, Ids, Note, parse_json
from libos.cli.closing import advise_going_on
from libos.cli.commands import app, command
from libos.cli.output import emit, is_json, tell
from libos.cli.parameters import argument, flag, option
from libos.cli.rendering import action, needs_text, request_text


@command(app)
def approvals(pid: AnyPid = None) -> None:
    """List approvals, questions and unknown outcomes that wait."""
    with libos.Kernel() as kernel:
        requests = kernel.approvals(pid) + (kernel.requests_below(pid) if pid else [])
    requests.sort(key=lambda request: request.time)
    emit(requests, "\n\n".join(f"{request_text(each)}\n{each.advice}" for each in requests))
    if not requests and not is_json():
        tell("Nothing waits for a person.")


@command(app)
def approve(
    ids: Ids,
    by: By = None,
    note: Note = "",
    remember: Annotated[bool, flag("Also allow what `approvals` shows after Remember.")] = False,
) -> None:
    """Allow exactly these actions, once each."""
    with libos.Kernel() as kernel:
        _confirm(kernel, "Approved", (kernel.approve(id, by, note, remember) for id in ids))


@command(app)
def reject(ids: Ids, by: By = None, note: Note = "") -> None:
    """Refuse actions or questions. The agent sees the note."""
    with libos.Kernel() as kernel:
        _confirm(kernel, "Rejected", (kernel.reject(id, by, note) for id in ids))


@command(app)
def answer(id: Id, text: Annotated[str, argument("TEXT")], by: By = None) -> None:
    """Reply to an agent's question."""
    with libos.Kernel() as kernel:
        _confirm(kernel, "Answered", [kernel.answer(id, text, by)])


@command(app)
def resolve(
    id: Id,
    done: Annotated[bool, flag("It happened.")] = False,
    result: Annotated[str | None, option("JSON", "With --done: what the call returns.")] = None,
    retry: Annotated[bool, flag("It didn't: make it again.")] = False,
    failed: Annotated[bool, flag("It didn't: raise an error.")] = False,
    by: By = None,
    note: Note = "",
) -> None:
    """Say what became of a call whose outcome is unknown."""
    if done + retry + failed != 1:
        raise libos.BadInput("Give exactly one of --done, --retry and --failed.")
    if result is not None and not done:
        raise libos.BadInput("--result goes only with --done.")
    value = None if result is None else parse_json("--result", result)
    with libos.Kernel() as kernel:
        request = kernel.resolve(
            id, "done" if done else "retry" if retry else "failed", value, by, note
        )
        _confirm(kernel, "Resolved", [request])


def _confirm(kernel: "libos.Kernel", verb: str, answers: Iterable["libos.Request"]) -> None:
    """Each answer is confirmed as it is given, because the next id may be wrong."""
    answered = []
    for request in answers:
        answered.append(request)
        line = f"{verb} {request.id}: {action(request.op, request.target)}"
        if verb == "Approved" and request.needs:
            line += f". It still waits: {needs_text(request)}"
        if is_json():
            tell(line)
        else:
            emit(None, line)
    emit(answered)
    for pid in dict.fromkeys(
        request.pid for request in answered if verb != "Approved" or not request.needs
    ):
        advise_going_on(kernel, pid)
