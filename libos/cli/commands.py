"""What every command shares: --json, --verbose, --evidence, and errors as exit statuses.

To add a command, put `@command(app)` on a function that returns its status, or None for 0.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

import libos
from libos.cli import output

FINE, FAILED, BAD_INPUT, WAITING, INTERRUPTED, BROKEN_PIPE = 0, 1, 2, 3, 130, 141
Command = TypeVar("Command", bound=Callable[..., int | None])


def _switches(
    json: Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Log diagnostics on stderr.")] = False,
    evidence: Annotated[
        str | None, typer.Option(metavar="PATH", help="Read this bundle, or copy of a store.")
    ] = None,
) -> None:
    if evidence is not None:
        os.environ["LIBOS_EVIDENCE"] = os.path.abspath(os.path.expanduser(evidence))
    if json:
        output.switch_to_json()
    if verbose or os.environ.get("LIBOS_LOG", "").lower() == "debug":
        from libos.cli.diagnostics import be_verbose

        be_verbose()


def _group(help: str) -> typer.Typer:
    # Plain help, because rich's takes longer to import than all the rest.
    return typer.Typer(
        help=help,
        callback=_switches,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


app = _group("Run AI agents under grants and a policy, on a signed log that can be replayed.")


def group(name: str, help: str) -> typer.Typer:
    commands = _group(help)
    app.add_typer(commands, name=name)
    return commands


def command(parent: typer.Typer, passes_through: bool = False) -> Callable[[Command], Command]:
    """One that `passes_through` leaves stdout, and the options after its first word, to another."""

    def register(function: Command) -> Command:
        @functools.wraps(function)
        def invoke(json: bool, verbose: bool, evidence: str | None, **arguments: Any) -> None:
            output.prepare()
            _switches(json, verbose, evidence)
            if passes_through:
                output.switch_back()
            try:
                status = function(**arguments) or FINE
            except Exception as error:
                status = _fail(error)
            raise typer.Exit(status)

        own = inspect.signature(function).parameters.values()
        vars(invoke)["__signature__"] = inspect.Signature([*own, *_SWITCHES])
        parent.command(context_settings={"allow_interspersed_args": not passes_through})(invoke)
        return function

    return register


_SWITCHES = inspect.signature(_switches).parameters.values()


def _fail(error: Exception) -> int:
    import logging

    logging.getLogger("libos").debug("command failed", exc_info=error)
    if isinstance(error, BrokenPipeError):
        return BROKEN_PIPE
    message, kind = str(error), type(error).__name__
    if not isinstance(error, libos.LibosError | OSError):
        message = f"Unexpected {kind}: {message}. Run with --verbose to see where, and report it."
    output.tell(f"Error: {message}", "red")
    try:
        output.emit({"ok": False, "kind": kind, "error": message})
    except OSError:
        return FAILED
    return BAD_INPUT if isinstance(error, libos.BadInput) else FAILED
