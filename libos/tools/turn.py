"""Running the tool calls of one reply."""

import asyncio

from libos import limits
from libos.errors import Denied, NetError, ToolError
from libos.kernel.process import Process
from libos.models.draft import Json
from libos.models.reply import ToolCall
from libos.tools.results import explain, show
from libos.tools.toolbox import Job, Toolbox

# What a model can do something about. Anything else is the process's own trouble.
RECOVERABLE = (Denied, NetError, ToolError, OSError, ValueError)

NOT_STARTED = "Cancelled: this call did not start."
INTERRUPTED = "Cancelled: this call was interrupted, and may or may not have taken effect."


def answer(call: ToolCall, content: str) -> Json:
    return {"role": "tool", "tool_call_id": call.id, "content": content}


async def run_calls(
    proc: Process, toolbox: Toolbox, calls: list[ToolCall], messages: list[Json]
) -> None:
    """Append one result for each call, in the order asked, however this ends."""
    results = [NOT_STARTED] * len(calls)

    async def run(position: int, job: Job) -> None:
        results[position] = INTERRUPTED
        try:
            results[position] = show(await job.run(proc))
        except RECOVERABLE as error:
            results[position] = explain(error)

    jobs: dict[int, Job] = {}
    for position, call in enumerate(calls):
        try:
            jobs[position] = toolbox.prepare(call)
        except RECOVERABLE as error:
            results[position] = explain(error)
    try:
        for batch in _batches(jobs):
            # One call's trouble cancels no other: that would leave an external effect unknown.
            ends = await asyncio.gather(*map(run, batch, batch.values()), return_exceptions=True)
            for end in ends:
                if end is not None:
                    raise end
    finally:
        messages.extend(map(answer, calls, results))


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
