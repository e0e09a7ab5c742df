"""The policies that ship with libos."""

from typing import Annotated

from libos.cli.commands import command
from libos.cli.output import emit, table
from libos.cli.parameters import argument
from libos.cli.policy.group import policy


@command(policy)
def packs(
    name: Annotated[str | None, argument("NAME", "A pack to print.")] = None,
) -> None:
    """List the packs that a policy can include, or print one."""
    from libos.policy import includes

    if name is not None:
        text = includes.read_pack(name)
        return emit({"name": name, "text": text}, text)
    about = {it: includes.read_pack(it).partition("\n")[0].lstrip("# ") for it in includes.packs()}
    emit([{"name": it, "summary": text} for it, text in about.items()], table(about.items()))
