"""Making a process of an image ready to run, from its records."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

log = logging.getLogger("libos")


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


def for_replay(state: State, image: Any, has_program: bool) -> "Loaded | None":
    """None if the caller has the program. `state` is a private fold, and may be changed.

    Of evidence, no path is left in it: code, skills and servers are those that the caller names.
    """
    from libos.kernel.images import Loaded

    store, spec = state.records.store, state.spec
    if image is not None and has_program:
        raise BadInput("Give a program or an image to replay, not both.")
    if store.evidence:
        if image is None and not has_program:
            raise BadInput(
                f"{store.place} is evidence, so the program that it names is never run. Replay "
                "your own copy: --image FILE, or kernel.replay(pid, program) if it was attached."
            )
        folder = spec["workspace"] and str(store.local(Path(spec["workspace"])))
        spec["settings"].pop("skills", None)
        spec |= {"workspace": folder, "aliases": [], "sealed": [], "guarded": [], "image": None}
    if image is None:
        return None if has_program else recorded_image(state)
    own = (loaded := Loaded.read(image)).spec()
    if own["digest"] != spec.get("digest"):
        log.warning("%s or its code differs from what process %s ran.", image, state.pid)
    spec |= {name: own[name] for name in ("image", "settings", "enclosure")}
    return loaded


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
