"""The tools for children, mail and supervision. Each runs alone, as their order matters."""

import re
from typing import Any, Literal

from pydantic import Field

from libos.capabilities.action import Action
from libos.errors import InvalidCall
from libos.kernel.lifecycle import default_model
from libos.kernel.primitives.supervise import Follow
from libos.kernel.process import Process
from libos.models.draft import Json
from libos.tools.builtin import NOTE_CHARS, Builtin, granted, grants_of
from libos.tools.results import Titled, show

# A path could lead to host code in a repository that nobody has vetted.
_BARE_NAME = re.compile(r"\w[\w.-]*(?<!\.yaml)(?<!\.yml)")
_PROCESS = "A pid, or the name of a running process."


class InTree(Builtin):
    alone = True


class Spawn(InTree):
    """Start a child process on a goal, and get its pid. It works on its own copy of the files,
    spends your budget, and can have only permissions that you have."""

    op = "spawn"
    goal: str
    image: str = Field("", description="The bare name of the agent to start.")
    instructions: str = Field("", description="Only for a copy of yourself.")
    grants: list[dict[str, Any]] | None = Field(
        None,
        description='Its permissions, such as [{"op": "fs.read", "target": "docs/**"}]. '
        "Left out, an image has its own, and a copy has none.",
    )
    calls: int | None = Field(None, ge=1, description="The most calls that it may make.")
    quarantine: dict[str, Any] | None = Field(
        None,
        description="To have it read untrusted text in your place: a JSON Schema for its answer, "
        "of an enum, a boolean, a number with minimum and maximum, or an object of those.",
    )

    @classmethod
    def describe(cls, catalog: Json) -> str:
        grants = grants_of(catalog)
        ops = ", ".join(dict.fromkeys(op for grant in grants for op in grant.ops))
        copies = any(grant.matches(Action("spawn", catalog["name"])) for grant in grants)
        said = f"Your ops: {ops}." + " Leave `image` out for a copy of yourself." * copies
        registered = ", ".join(catalog.get("images", ()))
        return f"{said} Registered images: {registered}." if registered else said

    async def run(self, proc: Process) -> str:
        image: str | Json = self.image
        grants, budget = self.grants, {"calls": self.calls} if self.calls else None
        if self.image in ("", proc.name) and (self.instructions or not self.image):
            own = proc.run.spec["image"] or {}
            image = {"name": proc.name, "model": default_model(proc.run.spec)}
            image["instructions"] = self.instructions or own.get("instructions", "")
            grants = grants or []
        elif not _BARE_NAME.fullmatch(self.image):
            raise InvalidCall("`image` is a bare name such as worker, and never a path or a file.")
        elif self.instructions:
            raise InvalidCall("An image has its own instructions. Put yours in `goal`.")
        return await proc.spawn(
            image, self.goal, grants=grants, budget=budget, quarantine=self.quarantine
        )


class Wait(InTree):
    """Wait until a child has ended, and get its result."""

    op = "spawn"
    pid: str
    timeout: float | None = Field(None, description="In seconds.")

    async def run(self, proc: Process) -> object:
        return await proc.wait(self.pid, self.timeout)


class Merge(InTree):
    """Take a child's changes to files into your own. Until then you don't see them."""

    op = "spawn"
    also = "fs.write"
    pid: str

    async def run(self, proc: Process) -> str:
        paths = await proc.merge(self.pid)
        return "\n".join(["Merged:", *paths]) if paths else "It has no changes to merge."


class Send(InTree):
    """Put a message in another process's mailbox."""

    op = "send"
    to: str = Field(description=_PROCESS)
    message: str

    @classmethod
    def describe(cls, catalog: Json) -> str:
        return f"Your parent is {catalog['parent']}." if catalog["parent"] else ""

    async def run(self, proc: Process) -> str:
        await proc.send(self.to, self.message)
        return "Sent."


class Receive(InTree):
    """Take the next message from your mailbox, waiting for one if need be."""

    op = "send"
    timeout: float | None = Field(None, description="In seconds.")

    async def run(self, proc: Process) -> object:
        sender, value = await proc.recv_message(self.timeout)
        return Titled(f"From {sender or 'outside'}.", value)


class Sleep(InTree):
    """Do nothing for a time."""

    op = ""
    seconds: float

    @classmethod
    def offered(cls, catalog: Json) -> bool:
        return not granted(catalog).isdisjoint(("send", "supervise"))

    async def run(self, proc: Process) -> str:
        await proc.sleep(self.seconds)
        return f"{self.seconds:g} s have passed."


class WatchProcess(InTree):
    """See the calls that another process has made, waiting for one if need be."""

    op = "supervise"
    process: str = Field(description=_PROCESS)
    after: int = Field(0, description="To go on from an earlier look.")

    async def run(self, proc: Process) -> str:
        args = {"do": "follow", "after": self.after}
        news = await proc._make(Follow(proc.run, self.process, args))
        lines = [
            f"{it['step']}. {it['op']} {it['target']!r} {_brief(it['args'])} -> {it['outcome']} "
            + _brief(it["error"] or it["result"])
            for it in news["steps"]
        ]
        end = f"Look on with after={news['after']}." if lines else "It has ended."
        return "\n".join([*lines, f"[That is process {news['pid']}. {end}]"])


def _brief(value: object) -> str:
    text = " ".join(show(value).split())
    return text if len(text) <= NOTE_CHARS else f"{text[:NOTE_CHARS]}..."


class ControlProcess(InTree):
    """Pause, resume or kill another process with all below it, or make a paused fork of it."""

    op = "supervise"
    process: str = Field(description=_PROCESS)
    action: Literal["pause", "resume", "kill", "fork"]
    step: int | None = Field(None, description="For a fork: the last step that it keeps.")

    async def run(self, proc: Process) -> str:
        if self.action == "fork":
            return await proc.fork(self.process, self.step)
        await getattr(proc, self.action)(self.process)
        return "Done."


TOOLS: dict[str, type[Builtin]] = {
    "spawn": Spawn,
    "wait": Wait,
    "merge": Merge,
    "send": Send,
    "recv": Receive,
    "sleep": Sleep,
    "watch_process": WatchProcess,
    "control_process": ControlProcess,
}
