"""A call that its server runs as a task. Its step stays open until the task's end is fetched."""

import asyncio
from contextvars import Context
from typing import NamedTuple

from libos import limits
from libos.adapters.mcp import wire
from libos.adapters.mcp.calls import McpCall
from libos.adapters.mcp.link import Link
from libos.adapters.mcp.wire import BAD_PARAMS, INTERNAL, Fault, Json, Lost, part


class Followed(NamedTuple):
    end: "asyncio.Future[Json]"  # the response, as the server gives it
    made: "asyncio.Task[Json]"  # and as it is once the call is on record


class Tasks:
    def __init__(self) -> None:
        self.known: dict[tuple[Link, str], Followed] = {}

    async def make(self, link: Link, call: McpCall) -> Json:
        """The call's response, or that which says that it is now a task."""

        async def follow(response: Json) -> Json:
            result = part(response, "result")
            task = result if result.get("resultType") == "task" else part(result, "task")
            if not isinstance(id := task.get("taskId"), str) or "content" in result:
                return response
            self._make_room(link, id)
            followed = self.known[link, id] = Followed(asyncio.Future(), made)
            begun.set_result(response)
            return await followed.end

        begun, call.follow = asyncio.Future[Json](), follow
        made = asyncio.create_task(call.respond(), context=Context())
        made.add_done_callback(lambda _: None if begun.done() else begun.set_result({}))
        try:
            return await begun or made.result()
        except asyncio.CancelledError as error:
            made.cancel(*error.args)
            await asyncio.gather(made, return_exceptions=True)
            raise

    def _make_room(self, link: Link, id: str) -> None:
        self._give_up(self.known.pop((link, id), None), "Its task's id was given to another.")
        if len(self.known) >= limits.MCP_TASKS:
            oldest = min(self.known, key=lambda key: not self.known[key].made.done())
            self._give_up(self.known.pop(oldest), f"{limits.MCP_TASKS} later tasks are open.")

    def _give_up(self, followed: Followed | None, why: str) -> None:
        if followed and not followed.end.done():
            followed.end.set_exception(Lost(INTERNAL, why))

    async def ended(self, link: Link, id: object, response: Json) -> Json:
        """The first response to come is the outcome, and is given ever after."""
        if not (followed := self.known.get((link, str(id)))):
            raise Fault(BAD_PARAMS, "No call of this client has begun that task.")
        if not followed.end.done():
            followed.end.set_result(response)
        return {**await asyncio.shield(followed.made)}

    async def told(self, link: Link, task: Json) -> Json:
        """A task's state, with the recorded outcome in place of any that it has."""
        if outcome := {key: part(task, key) for key in ("error", "result") if task.get(key)}:
            response = await self.ended(link, task.get("taskId"), {"jsonrpc": "2.0", **outcome})
            task = {key: task[key] for key in task if key not in outcome}
            if "error" in response:
                return task | {"status": "failed", "error": response["error"]}
            return task | {"result": wire.result_of(response)}
        if task.get("status") == "cancelled":
            self._give_up(self.known.get((link, str(task.get("taskId")))), "It was cancelled.")
        return task

    async def close(self) -> None:
        made = [each.made for each in self.known.values()]
        for each in made:
            each.cancel()
        await asyncio.gather(*made, return_exceptions=True)
