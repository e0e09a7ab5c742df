"""What the `policy` commands share."""

from typing import Annotated

import typer

from libos.cli.commands import group

policy = group("policy", "Write, check, test and sign policies.")
File = Annotated[str, typer.Argument(metavar="FILE", help="Such as policy.yaml.")]
