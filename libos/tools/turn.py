"""Running the tool calls of one reply."""

import asyncio

from libos import limits
from libos.errors import Conflict, Denied, NetError, ProcessError, ToolError
from libos.kernel.process import Process
from libos.models.draft import Json
from libos.models.reply import ToolCall
from libos.tools.results import Titled, explain, show
from libos.tools.toolbox import Job, Toolbox

# What a model can do something about. Anything else is the process's own trouble.
RECOVERABLE = (Conflict, Denied, NetError, ProcessError, ToolError, OSError, ValueError)

NOT_STARTED = "Cancelled: this call did not start."
INTERRUPTED = "Cancelled: this call was interrupted, and may or may not have taken effect."


def answer(call: ToolCall, content: str) -> Json:
    return {"role": "tool", "tool_call_id": call.id, "content": content}


async def run_calls(
    proc: Process, toolbox: Toolbox, calls: list[ToolCall], messages: list[Json]
) -> bool:
    """Append one result for each call, in the order asked, however this ends.

    Returns whether the catalog may have changed.
    """
    fit = toolbox.shelf.fit
    results = [NOT_STARTED] * len(calls)

    async def run(position: int, job: Job) -> None:
        results[position] = INTERRUPTED
        try:
            match await job.run(proc):
                case Titled(title, value):
                    results[position] = f"{title}\n{fit(show(value))}"
                case value:
                    results[position] = fit(show(value))
        except RECOVERABLE as error:
            results[position] = fit(explain(error))

    jobs: dict[int, Job] = {}
    for position, call in enumerate(calls):
        try:
            jobs[position] = toolbox.prepare(call)
        except RECOVERABLE as error:
            results[position] = fit(explain(error))
    try:
        for batch in _batches(jobs):
            # One call's trouble cancels no other: that would leave an external effect unknown.
            ends = await asyncio.gather(*map(run, batch, batch.values()), return_exceptions=True)
            for end in ends:
                if end is not None:
                    raise end
    finally:
        messages.extend(map(answer, calls, results))
    return any(job.changes_catalog for job in jobs.values())


def _batches(jobs: dict[int, Job]) -> list[dict[int, Job]]:
    """Consecutive calls that can run together.

    These follow from the reply alone. With a pool of workers, what starts next would depend on
    what finished first, and two edits of one file could run in either order.
    """
    batches: list[dict[int, Job]] = [{}]
    for position, job in jobs.items():
        batch = batches[-1]
        if len(batch) >= limits.PARALLEL_TOOL_CALLS or any(map(job.clashes, batch.values())):
            batches.append({})
        batches[-1][position] = job
    return batches
