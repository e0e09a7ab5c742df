"""What every command shares: --json, --verbose, --evidence, and errors as exit statuses.

To add a command, put `@command(app)` on a function that returns its status, or None for 0.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeVar

import click

import libos
from libos.cli import output, parameters
from libos.cli.parameters import flag, option

FINE, FAILED, BAD_INPUT, WAITING, INTERRUPTED, BROKEN_PIPE = 0, 1, 2, 3, 130, 141
Function = TypeVar("Function", bound=Callable[..., int | None])


def _switches(
    json: Annotated[bool, flag("Print only JSON on stdout.")] = False,
    verbose: Annotated[bool, flag("Log diagnostics on stderr.")] = False,
    evidence: Annotated[str | None, option("PATH", "Read this bundle, or copy of a store.")] = None,
) -> None:
    if evidence is not None:
        os.environ["LIBOS_EVIDENCE"] = os.path.abspath(os.path.expanduser(evidence))
    if json:
        output.switch_to_json()
    if verbose or os.environ.get("LIBOS_LOG", "").lower() == "debug":
        from libos.cli.diagnostics import be_verbose

        be_verbose()


class Command(click.Command):
    """Its parameters are made only if it is the one that was asked for."""

    def __init__(self, name: str, function: Callable[..., int | None], passes_through: bool):
        settings = {"allow_interspersed_args": not passes_through}
        super().__init__(name, settings, self._run, help=function.__doc__)
        self._function, self._passes_through = function, passes_through

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if not self.params:
            self.params = parameters.of(self._function) + parameters.of(_switches)
        return super().get_params(ctx)

    def _run(self, json: bool, verbose: bool, evidence: str | None, **arguments: Any) -> None:
        try:
            output.prepare()
            _switches(json, verbose, evidence)
            if self._passes_through:
                output.switch_back()
            status = self._function(**arguments) or FINE
        except KeyboardInterrupt:
            status = INTERRUPTED
        except Exception as error:
            status = _fail(error)
        sys.exit(status)


class Group(click.Group):
    def __init__(self, name: str, help: str) -> None:
        settings = {"help_option_names": ["-h", "--help"]}
        super().__init__(name, help=help, context_settings=settings, callback=_switches)
        self.params = parameters.of(_switches)

    def list_commands(self, ctx: click.Context) -> list[str]:
        """As they were added, with the groups last."""
        return sorted(self.commands, key=lambda name: isinstance(self.commands[name], Group))


def _set_up_completion(install: bool, context: click.Context, _: object, given: bool) -> None:
    if given and not context.resilient_parsing:
        from libos.cli.completion import set_up

        click.echo(set_up(app, install))
        context.exit()


app = Group(
    "agentctl", "Run AI agents under grants and a policy, on a signed log that can be replayed."
)
for _verb in ("install", "show"):
    click.option(
        f"--{_verb}-completion",
        is_flag=True,
        expose_value=False,
        callback=partial(_set_up_completion, _verb == "install"),
        help=f"{_verb.capitalize()} the completion script for your SHELL.",
    )(app)


def group(name: str, help: str) -> Group:
    app.add_command(commands := Group(name, help))
    return commands


def command(parent: Group, passes_through: bool = False) -> Callable[[Function], Function]:
    """One that `passes_through` leaves stdout, and the options after its first word, to another.

    It has its function's name, without any underscore at the end.
    """

    def register(function: Function) -> Function:
        parent.add_command(Command(function.__name__.rstrip("_"), function, passes_through))
        return function

    return register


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
