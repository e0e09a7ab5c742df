"""Arguments that several commands take: their completion and their parsing."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, overload

import libos
from libos.cli.parameters import argument, option


def _pids() -> list[str]:
    with suppress(libos.LibosError), libos.Kernel() as kernel:  # the command will say what is wrong
        return [each.pid for each in kernel.ps(all=True)]
    return []


def _request_ids() -> list[str]:
    with suppress(libos.LibosError), libos.Kernel() as kernel:
        return [each.id for each in kernel.approvals()]
    return []


_PID = argument("PID", "A pid, a unique start of it, or a unique name.", _pids)
_ID = argument("ID", "A request's id, or a unique start of it.", _request_ids)
Pid = Annotated[str, _PID]
AnyPid = Annotated[str | None, _PID]
Id = Annotated[str, _ID]
Ids = Annotated[list[str], _ID]
By = Annotated[str | None, option("NAME", "Who decides, if not this user.")]
Note = Annotated[str, option("TEXT", "Why. It goes on record.")]
Context = Annotated[list[str] | None, option("K=V", "A fact about the run.")]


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


def parse_budget(texts: list[str] | None) -> dict[str, Any]:
    """An amount is a number, or else text such as 2h for the kernel to read."""
    amounts: dict[str, Any] = parse_pairs("--budget", texts)
    for name, text in amounts.items():
        with suppress(libos.BadInput):
            amounts[name] = parse_json("--budget", text)
    return amounts


@overload
def read_file(file: str) -> str: ...
@overload
def read_file(file: None) -> None: ...
def read_file(file: str | None) -> str | None:
    from libos.documents import read_text

    return None if file is None else read_text(Path(file))
