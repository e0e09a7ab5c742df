"""A command's parameters, as click's, from its function's signature.

Each is `Annotated` with an `argument`, `option` or `flag`. Its type and default say the rest. This
is typer's way, but typer and the pydantic that it loads take longer to import than `ps` to run.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_origin

import click


class Described(NamedTuple):
    kind: type[click.Parameter]
    metavar: str | None
    help: str | None
    names: tuple[str, ...] = ()
    """A short name, or a long one in place of the parameter's own."""
    range: tuple[int | None, int | None] | None = None
    choices: Callable[[], list[str]] | None = None
    """For the shell to complete from. Otherwise it offers files."""


def argument(
    metavar: str, help: str | None = None, choices: Callable[[], list[str]] | None = None
) -> Described:
    return Described(click.Argument, metavar, help, choices=choices)


def option(
    metavar: str, help: str, *names: str, min: int | None = None, max: int | None = None
) -> Described:
    return Described(click.Option, metavar, help, names, None if min is None else (min, max))


def flag(help: str, *names: str) -> Described:
    return Described(click.Option, None, help, names)


def of(function: Callable[..., Any]) -> list[click.Parameter]:
    """`**more: Annotated[Any, other]` stands for all the parameters of another function."""
    found = []
    for given in inspect.signature(function).parameters.values():
        is_more = given.kind is given.VAR_KEYWORD
        found += of(get_args(given.annotation)[1]) if is_more else [_parameter(given)]
    return found


def _parameter(given: inspect.Parameter) -> click.Parameter:
    hint, it = get_args(given.annotation)
    if isinstance(hint, UnionType):
        [hint] = {*get_args(hint)} - {NoneType}
    many, required = get_origin(hint) is list, given.default is given.empty
    kind = get_args(hint)[0] if many else hint

    def complete(_: object, __: object, start: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        if it.choices is None:
            return [CompletionItem(start, "file")]
        return [each for each in it.choices() if each.startswith(start)]

    settings = {"required": required, "metavar": it.metavar, "help": it.help}
    settings |= {"type": click.Path(path_type=Path) if kind is Path else kind}
    settings |= {"type": click.IntRange(*it.range)} if it.range else {}
    settings |= {"shell_complete": complete}
    if many:
        settings["callback"] = lambda _, __, values: [*values] or None
    elif not required:
        settings["default"] = given.default
    if it.kind is click.Argument:
        metavar = it.metavar + "..." * many
        settings["metavar"] = metavar if required else f"[{metavar}]"
        return click.Argument([given.name], nargs=-1 if many else 1, **settings)
    if many:
        settings |= {"multiple": True, "help": f"{it.help} Can be repeated."}
    elif kind is bool:
        settings["is_flag"] = True
    else:
        settings["show_default"] = bool(given.default) and not required
    is_named = any(name.startswith("--") for name in it.names)
    own = [] if is_named else [f"--{given.name.replace('_', '-')}"]
    return click.Option([given.name, *own, *it.names], **settings)
