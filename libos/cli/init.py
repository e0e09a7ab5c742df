"""`agentctl init`: a first agent."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import libos
from libos.cli.commands import app, command
from libos.cli.output import emit, tell
from libos.cli.parameters import argument

_FILES = ("agent.yaml", "agent.py", "shop.py", "policy.yaml")


@command(app)
def init(
    folder: Annotated[str, argument("FOLDER", "Made if it is missing.")] = ".",
) -> None:
    """Write a small agent that runs at once."""
    paths = [Path(folder, name) for name in _FILES]
    if present := [str(path) for path in paths if os.path.lexists(path)]:
        raise libos.BadInput(
            f"That would overwrite {', '.join(present)}. Name another folder: `agentctl init NEW`."
        )
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path in paths:
            with path.open("xb") as file:
                file.write(Path(__file__).with_name("starter").joinpath(path.name).read_bytes())
    except OSError as error:
        raise libos.BadInput(f"Can't write to {folder}: {error.strerror}. Name another.") from None
    emit({"files": paths}, "\n".join(f"Wrote {path}" for path in paths))
    enter = "" if folder == "." else f"cd {shlex.quote(folder)} && "
    tell(f"  {enter}agentctl run agent.yaml  # run it")
