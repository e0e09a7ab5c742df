"""The program of a `model:` image: ask the model, run its tool calls, and ask again.

Resume and replay run it again, so it has no clock, randomness or I/O but the process's own.
"""

from libos import limits
from libos.errors import ModelError
from libos.kernel.process import Process
from libos.models.draft import Json
from libos.models.reply import Reply
from libos.models.server import TOO_LONG
from libos.tools.toolbox import Toolbox, read_catalog
from libos.tools.turn import answer, run_calls
from libos.tools.window import GO_ON, Window

CUT_REPLIES = 3  # in a row that reach the length limit, before the process gives up

NO_GOAL = "Begin."  # no API takes a conversation without a user's message
NOT_RUN = "Not run: your reply was cut off at the length limit. Make fewer or shorter calls."


async def main(proc: Process, goal: str) -> str:
    instructions = proc.image.instructions
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    messages.append({"role": "user", "content": goal if goal.strip() else NO_GOAL})
    return await converse(proc, messages)


async def converse(proc: Process, messages: list[Json]) -> str:
    """Extend `messages` until the model answers without a tool call, and return that answer.

    However this ends, every tool call in `messages` has a result, so the conversation can go on.
    The process's budget is what bounds the number of turns.
    """
    window = Window(messages, proc.run.spec["settings"].get("window"))
    toolbox = Toolbox(await read_catalog(proc), window.shelf)
    cuts, begun = 0, ""
    while True:
        window.fit(toolbox.specs)
        if window.shelf.texts and not toolbox.catalog["handles"]:
            toolbox = Toolbox(toolbox.catalog, window.shelf)
        try:
            reply = await _ask(proc, window.view(), toolbox.specs)
        except ModelError as error:
            if _is_too_long(error) and window.shrink():
                continue
            raise
        window.counted(reply.tokens["input"])
        if reply.stop not in ("end", "tool_calls", "length"):
            raise ModelError(
                f"The model stopped without finishing: {reply.stop}.", partial=reply.text
            )
        messages.append(reply.message)
        if reply.stop == "end":
            return begun + reply.text
        if reply.stop == "tool_calls":
            cuts, begun = 0, ""
            if await run_calls(proc, toolbox, reply.tool_calls, messages):
                toolbox = Toolbox(await read_catalog(proc), window.shelf)
            continue
        # Arguments that were cut short can still parse, so none of the calls is trusted.
        refused = [answer(call, NOT_RUN) for call in reply.tool_calls]
        messages.extend(refused or [{"role": "user", "content": GO_ON}])
        cuts, begun = cuts + 1, "" if refused else begun + reply.text
        if cuts == CUT_REPLIES:
            raise ModelError(
                f"{cuts} replies in a row were cut off at the model's length limit. "
                "Ask for less, or give the model a larger context.",
                partial=begun,
            )


def _is_too_long(error: ModelError) -> bool:
    """A server says so either in refusing the request or in the middle of its stream."""
    said = str(error)
    broke = "broke off" in said and TOO_LONG.search(said) is not None
    return broke or said.startswith("The conversation is too long")


async def _ask(proc: Process, messages: list[Json], tools: list[Json]) -> Reply:
    for attempt in range(limits.MODEL_RETRIES):
        try:
            return await proc.model(messages, tools=tools)
        except ModelError as error:
            if not error.retryable:
                raise
        await proc.sleep(attempt)
    return await proc.model(messages, tools=tools)
