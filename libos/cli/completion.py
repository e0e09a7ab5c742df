"""Setting up a shell to complete `agentctl`."""

import os
import shlex
from pathlib import Path

import click
from click.shell_completion import get_completion_class

# Where each shell's script goes, and the file that has to load it, from the home folder.
_PLACES = {
    "bash": (".bash_completions/agentctl.sh", ".bashrc"),
    "zsh": (".zfunc/_agentctl", ".zshrc"),
    "fish": (".config/fish/completions/agentctl.fish", None),
}


def set_up(app: click.Command, install: bool) -> str:
    """What to print: the script, or where it was installed."""
    shell = os.path.basename(os.environ.get("SHELL", ""))
    if shell not in _PLACES or not (kind := get_completion_class(shell)):
        raise click.UsageError(f"Set SHELL to one of {', '.join(_PLACES)}, not {shell!r}.")
    script = kind(app, {}, "agentctl", "_AGENTCTL_COMPLETE").source()
    if not install:
        return script
    place, loader = _PLACES[shell]
    path = Path.home() / place
    line = f"source {shlex.quote(str(path))}"
    line = f"autoload -Uz compinit && compinit; {line}" if shell == "zsh" else line
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(script)
        if loader:
            with open(Path.home() / loader, "a+b") as file:
                file.seek(0)
                if os.fsencode(line) not in file.read():
                    file.write(os.fsencode(f"\n{line}\n"))
    except OSError as error:
        raise click.FileError(error.filename, error.strerror) from None
    return f"Wrote {path}. It takes effect in a new shell."
