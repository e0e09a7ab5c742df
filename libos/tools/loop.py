"""The program of a `model:` image: ask the model, run its tool calls, and ask again.

Resume and replay run it again, so it has no clock, randomness or I/O but the process's own.
"""

from libos import limits
from libos.errors import ModelError
from libos.kernel.process import Process
from libos.models.draft import Json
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
    cuts, begun, failures = 0, "", 0
    while True:
        _hear(proc, messages)
        window.fit(toolbox.specs)
        if window.shelf.texts and not toolbox.catalog["handles"]:
            toolbox = Toolbox(toolbox.catalog, window.shelf)
        try:
            reply = await proc.model(window.view(), tools=toolbox.specs)
        except ModelError as error:
            if error.retryable and failures < limits.MODEL_RETRIES:
                await proc.sleep(failures)
                failures += 1
            elif _is_too_long(error) and window.shrink():
                failures = 0
            else:
                raise
            continue
        failures = 0
        window.counted(reply.tokens["input"])
        if reply.stop not in ("end", "tool_calls", "length"):
            raise ModelError(
                f"The model stopped without finishing: {reply.stop}.", partial=reply.text
            )
        messages.append(reply.message)
        if reply.stop == "end":
            if not _hear(proc, messages):
                return begun + reply.text
            cuts, begun = 0, ""
            continue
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


def _hear(proc: Process, messages: list[Json]) -> bool:
    """A fork's new goal is the user's next message, so all before it stays as it was sent."""
    goals = proc.run.new_goals()
    messages.extend({"role": "user", "content": goal} for goal in goals)
    return bool(goals)
