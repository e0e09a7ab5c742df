"""The part of a process's interface that deals with other processes."""

from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from typing import Any, NamedTuple, cast

from libos.kernel.call import Call
from libos.kernel.primitives.fs import PathLike
from libos.kernel.primitives.mail import Receive, Send
from libos.kernel.reports import StepReport
from libos.kernel.run import Run

Specs = Sequence[Mapping[str, Any]]


class Message(NamedTuple):
    sender: str | None
    """A pid, or None for a message from outside."""
    value: Any


def _within(seconds: float | None) -> dict[str, float]:
    return {} if seconds is None else {"seconds": seconds}


class Family:
    run: Run

    def _make(self, call: Call) -> Coroutine[Any, Any, Any]:
        raise NotImplementedError

    @property
    def parent(self) -> str | None:
        """The pid of the process that spawned this one."""
        return self.run.parent

    async def spawn(
        self,
        image: PathLike | Mapping[str, Any],
        goal: str = "",
        *,
        grants: Specs | None = None,
        budget: Mapping[str, float | str] | None = None,
        cwd: str | None = None,
        quarantine: Mapping[str, Any] | None = None,
    ) -> str:
        """Start a child, and return its pid. `grants` replace the image's own.

        With `quarantine`, a schema of choices and numbers, `wait` gives only what fits that, and
        not the child's label `untrusted`.
        """
        from libos.kernel.primitives.spawn import Spawn

        args = {"goal": goal, "grants": grants, "budget": budget, "cwd": cwd}
        args["quarantine"] = quarantine
        return cast(str, await self._make(Spawn(self.run, image, args)))

    async def wait(self, pid: str, timeout: float | None = None) -> Any:
        """A child's result. Raises ProcessError if it failed or was killed, or TimeoutError."""
        from libos.kernel.primitives.spawn import Wait

        return await self._make(Wait(self.run, pid, _within(timeout)))

    async def merge(self, pid: str) -> list[str]:
        """Take a child's changes to files, all or none, and return their paths."""
        from libos.kernel.primitives.spawn import Merge

        return cast(list[str], await self._make(Merge(self.run, pid)))

    async def restrict(self, grants: Specs) -> None:
        """From now on an action needs one of these, as well as what it needed before."""
        from libos.kernel.primitives.spawn import Restrict

        await self._make(Restrict(self.run, "", {"grants": grants}))

    async def send(self, pid: str, value: Any) -> None:
        await self._make(Send(self.run, pid, {"value": value}))

    async def recv(self, timeout: float | None = None) -> Any:
        return (await self.recv_message(timeout)).value

    async def recv_message(self, timeout: float | None = None) -> Message:
        return Message(*await self._make(Receive(self.run, "", _within(timeout))))

    async def follow(self, pid: str) -> AsyncIterator[StepReport]:
        """All of another process's steps, each again when it ends, until that process ends."""
        from libos.kernel.primitives.supervise import Follow

        after = 0
        while after is not None:
            news = await self._make(Follow(self.run, pid, {"do": "follow", "after": after}))
            pid, after = news["pid"], news["after"]
            for step in news["steps"]:
                yield StepReport(**step)

    async def pause(self, pid: str) -> None:
        await self._order(pid, "pause")

    async def resume(self, pid: str) -> None:
        await self._order(pid, "resume")

    async def kill(self, pid: str) -> None:
        await self._order(pid, "kill")

    async def fork(self, pid: str, at: int | str | None = None) -> str:
        """The fork is paused, and its external effects need approval."""
        return cast(str, await self._order(pid, "fork", at=at))

    async def _order(self, pid: str, do: str, **args: Any) -> Any:
        from libos.kernel.primitives.supervise import Order

        return await self._make(Order(self.run, pid, {"do": do, **args}))
