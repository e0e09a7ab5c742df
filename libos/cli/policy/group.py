"""What the `policy` commands share."""

from typing import Annotated

from libos.cli.commands import group
from libos.cli.parameters import argument

policy = group("policy", "Write, check, test and sign policies.")
File = Annotated[str, argument("FILE", "Such as policy.yaml.")]
