"""A call from start to end: its record if it has one, or else the gate, then the effect."""

from asyncio import CancelledError, _get_running_loop
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import Any

from libos import limits
from libos.errors import Deferred, InvalidCall, LibosError, StoreError
from libos.kernel import approvals, gate, tallies, trees, turns
from libos.kernel.call import Call, current
from libos.kernel.callers import Caller
from libos.kernel.history import NEVER
from libos.kernel.run import Scope
from libos.kernel.turns import SCARCE

CROWDED_SECONDS = 0.25  # how often a call that waits for its budget looks for dead holders


async def make(call: Call, caller: Caller) -> Any:
    run = call.run
    parent = current.get() or call.around
    scope = run.scope if parent is None else _nest(call, parent)
    call.loop = caller.loop or call.loop
    scope.calls.add(call)
    scope.moves = entered = scope.moves + 1
    try:
        if scope.tape and await scope.tape.play(call, caller):
            if run.progress and not run.replaying:
                run.progress.note(call)
        else:
            while call.outcome is None:
                while scope.sent_back and caller.loop and (twin := _twin_ahead(call, scope)):
                    await caller.wait(twin)
                await caller.admit(call)
                if call.parked or scope.sent_back:
                    _note_sent_back(call, scope, bool(call.parked and not call.number))
                if call.parked:
                    await _wait(call, caller)
                elif call.outcome is None:
                    run.performing.add(call)
                    if call.deadline or call.op in SCARCE:
                        await turns.perform(call, caller)
                    else:
                        await caller.perform(call)
                    if call.escapes and call.cause:
                        raise call.cause
                    if call.outcome is None:
                        call.again()
            run.unclaimed.discard(call.number)
            if scope.moves != entered or len(scope.calls) > 1:
                await caller.take_turn(scope)
            if run.progress and (why := run.progress.note(call)):
                _pause(call, why)
            if run.watch.step:
                run.report(call)
        return call.result()
    except CancelledError:
        _cancel(call)
        raise
    finally:
        scope.calls.discard(call)
        if scope.sent_back:
            _note_sent_back(call, scope, False)
        scope.moves += 1
        run.forget(call)


def _twin_ahead(call: Call, scope: Scope) -> "Future[None] | None":
    """Equal calls meet their steps in the order in which they came, so they must get them so."""
    nearest = None
    for other, back in () if call.number else [*scope.sent_back.items()]:
        if other is call:
            break
        if (other.parked is None or other.parked.done()) and call.is_twin(other):
            nearest = back
    return nearest


def _note_sent_back(call: Call, scope: Scope, again: bool) -> None:
    """Either way it has been to the gate, which a twin may be waiting for."""
    back = scope.sent_back.get(call) if again else scope.sent_back.pop(call, None)
    if again:
        scope.sent_back[call] = Future()
    if back:
        back.set_result(None)


def _nest(call: Call, parent: Call) -> Scope:
    outer: Call | None = parent
    while outer and outer.run is not call.run:  # a tool may drive a process of its own
        outer = outer.around
    call.around = parent
    if outer is None:
        return call.run.scope
    call.parent, call.loop, call.depth = outer, outer.loop, outer.depth + 1
    if call.depth > limits.CALL_DEPTH:
        raise InvalidCall(f"Calls are nested more than {limits.CALL_DEPTH} deep.")
    return call.run.scope_in(outer)


def _pause(call: Call, why: str) -> None:
    run = call.run
    with suppress(LibosError):  # it has been stopped, and its next call finds that out
        run.journal.write(lambda _: trees.pause(run.journal, run.state(), "libos", "loop", why))


async def _wait(call: Call, caller: Caller) -> None:
    run, parked = call.run, call.parked
    if counters := call.unready:
        call.unready = call.parked = None
        for _ in tallies.prepare(run.journal, counters):
            await caller.idle(1)
        return
    if call.crowded and parked:
        call.hurried = caller.loop is None and _get_running_loop() is not None
        await caller.wait(parked, 0 if call.hurried else CROWDED_SECONDS)
        call.crowded, call.parked = False, None
        return
    request = None
    if call.request_id and (run.on_defer == "raise" or run.watch.request):
        request = run.journal.read(_describe, call)
    if run.on_defer == "raise" and parked and not parked.done():
        if request:
            reason = f"{request.op} {request.target!r} waits for a person. {request.reason}"
            raise Deferred(f"{reason} {request.advice}", request.id)
        if run.journal.read(lambda _: run.state().paused):
            raise Deferred(f"The process is paused. Run `agentctl resume {run.pid}`.")
    if request and run.watch.request and call.announced != request.id:
        call.announced = request.id
        run.watch.request(request)
    until = gate.wakes_at(call)
    timed = until != NEVER
    if caller.loop is None and (not timed or call.clamped == NEVER or call.request_id):
        _spare_the_loop(call)
    with call.parent.waiting() if call.parent else nullcontext(), turns.lending(call):
        timeout = until / 1000 - run.journal.clock() if timed else None
        if parked and not await caller.wait(parked, timeout):
            call.rang = True
            run.parked.discard(call)
    call.parked = None


def _spare_the_loop(call: Call) -> None:
    """To block the thread that runs a tree's processes would stop them all."""
    run = call.run
    if run.dispatcher is None or run.dispatcher.loop is not _get_running_loop():
        return
    if run.spec["image"] and not (run.patient and call.request_id):
        run.suspend()
    elif call.op == "wait":
        raise InvalidCall("This wait could never end, as it blocks the child's loop. Await it.")


def _describe(call: Call) -> approvals.Request | None:
    state = call.run.journal.state(call.run.pid)
    step = state.requests.get(call.number)
    return approvals.describe(state, step) if step else None


def _cancel(call: Call) -> None:
    run = call.run
    call.cancelled = True
    if run.replaying or (run.stopped and not call.intent):
        return
    try:  # the cancellation must reach the program whatever the store says
        run.journal.write(gate.cancel, call)
        if call.intent and call.outcome is None and call not in run.performing:
            run.journal.write(gate.settle, call)  # admitted, but never handed over to be performed
    except StoreError as error:  # no later step may go on record without it
        run.stop(error)
    except LibosError:
        pass
