"""How a folder appears inside a sandbox. Workspaces make these, and containers mount them."""

from pathlib import Path
from typing import NamedTuple

OPAQUE = "user.overlay.opaque"
"""On a folder in a layer of an overlay, this attribute hides what the layers below have there."""


class Mount(NamedTuple):
    """`source` appears at `at`. With `lowers`, topmost first, it is an overlay's upper folder."""

    at: Path
    source: Path
    writable: bool
    lowers: tuple[Path, ...] = ()
    work: Path | None = None
