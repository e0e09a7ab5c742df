"""Making a process of an image ready to run, from its records."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from libos.errors import BadInput
from libos.kernel.journal import Journal
from libos.kernel.process import Process
from libos.kernel.run import Run
from libos.kernel.state import State
from libos.kernel.tools import HostTool
from libos.network.secrets import Secrets
from libos.policy.policy import Policy

if TYPE_CHECKING:
    from libos.kernel.images import Loaded


class Elsewhere(BadInput):
    """Only the application that has the process's tools can run it."""


def recorded_image(state: State) -> "Loaded":
    from libos.kernel.images import Loaded

    state.records.store.check_own()
    if not state.check_whole().spec["image"]:
        mode = "session" if state.spec["session"] else "resume"
        raise Elsewhere(
            f"Process {state.pid} was attached from Python, so only its own program can run "
            f"it: kernel.attach({state.pid!r}, {mode}=True), or kernel.replay(pid, program)."
        )
    return Loaded.recorded(state.spec["image"])


def borrowed(state: State, lender: Mapping[str, HostTool]) -> dict[str, HostTool]:
    """The tools that it has from an attached ancestor, which no file holds."""
    names = state.spec.get("borrowed", ())
    if missing := [name for name in names if name not in lender]:
        raise Elsewhere(
            f"Process {state.pid} uses the tool {missing[0]} of the application that attached "
            f"process {state.top}. It goes on when that is attached again."
        )
    return {name: lender[name] for name in names}


def process_for(
    journal: Journal,
    state: State,
    policy: Policy,
    secrets: Secrets,
    loaded: "Loaded",
    lent: Mapping[str, HostTool],
) -> Process:
    process = Process(Run(journal, state, policy, loaded.files, secrets))
    process.image, process.run.tools = loaded.image, {**lent, **loaded.tools}
    process.run.references = {**loaded.references}
    return process
