"""Arguments that several commands take: their completion and their parsing."""

from typing import Annotated, Any

import typer

import libos


def _pids(incomplete: str) -> list[str]:
    try:
        with libos.Kernel() as kernel:
            return [each.pid for each in kernel.ps(all=True) if each.pid.startswith(incomplete)]
    except libos.LibosError:  # the command itself will say what is wrong
        return []


def _request_ids(incomplete: str) -> list[str]:
    try:
        with libos.Kernel() as kernel:
            return [each.id for each in kernel.approvals() if each.id.startswith(incomplete)]
    except libos.LibosError:
        return []


_PID = typer.Argument(
    metavar="PID", autocompletion=_pids, help="A pid, a unique start of it, or a unique name."
)
_ID = typer.Argument(
    metavar="ID", autocompletion=_request_ids, help="A request's id, or a unique start of it."
)
Pid = Annotated[str, _PID]
AnyPid = Annotated[str | None, _PID]
Id = Annotated[str, _ID]
Ids = Annotated[list[str], _ID]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decides, if not this user.")]
Note = Annotated[str, typer.Option(metavar="TEXT", help="Why. It goes on record.")]
Context = Annotated[
    list[str] | None, typer.Option(metavar="K=V", help="A fact about the run. Can be repeated.")
]


def parse_pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals) or name != name.strip():
            raise libos.BadInput(f"{option} takes NAME=VALUE, not {text!r}.")
        if name in pairs:
            raise libos.BadInput(f"{option} gives {name!r} twice. Keep one.")
        pairs[name] = value
    return pairs


def parse_json(option: str, text: str) -> Any:
    import json

    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise libos.BadInput(f"{option} takes JSON, and {text!r:.200} is not: {error}.") from None


def parse_args(text: str) -> dict[str, Any]:
    if not isinstance(args := parse_json("--args", text), dict):
        raise libos.BadInput("""--args takes a JSON object, such as '{"amount": 5}'.""")
    return args
