"""`agentctl hook`: installing it, and answering it from a server."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import libos
from libos.cli import hook
from libos.cli.commands import command, group
from libos.cli.output import emit, tell
from libos.cli.parameters import flag, option

hooks = group("hook", "Put a coding agent's tools under a policy.")


@command(hooks)
def claude(
    policy: Annotated[str | None, option("FILE", "The policy.")] = None,
    add_dir: Annotated[
        list[str] | None,
        option("FOLDER", "One outside the project that tools may reach."),
    ] = None,
    install: Annotated[bool, flag("Add it to the settings.")] = False,
    uninstall: Annotated[bool, flag("Take it out again.")] = False,
    user: Annotated[bool, flag("For every project, not this one.")] = False,
) -> int | None:
    """Be Claude Code's hook: judge the event on stdin."""
    if install == uninstall:
        if install or user or os.isatty(0):
            raise libos.BadInput("Give either --install or --uninstall. Claude Code runs the hook.")
        return hook.call(policy, add_dir or [])
    from libos.adapters.claude import settings

    file = Path(".claude/settings.local.json")
    if user:
        file = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude", "settings.json")
    line = _command(policy or os.environ.get("LIBOS_POLICY"), add_dir or []) if install else None
    changed = settings.install(file, line, hook.HOOK_SECONDS + 10, policy)
    said = f"The hook is {'now' if changed else 'already'} in {file}."
    said += " Commands run in Claude Code's sandbox, unless that file turns it off."
    if uninstall:
        said = f"The hook is {'no longer' if changed else 'not'} in {file}."
    emit({"file": str(file.absolute()), "installed": install, "changed": changed}, said)
    return None


def _command(policy: str | None, folders: list[str]) -> str:
    """With -E and -P, no module of the project's can stand in for one of ours."""
    words = [sys.executable, "-EP", "-m", "libos.cli", "hook", "claude"]
    if policy:
        libos.Policy.load(policy)
        words += "--policy", os.path.abspath(policy)
    for folder in folders:
        if not os.path.isdir(folder):
            raise libos.BadInput(f"--add-dir {folder} is not a folder.")
        words += "--add-dir", os.path.abspath(folder)
    place = libos.Kernel().place
    store = f"LIBOS_HOME={shlex.quote(str(place.home))} " * bool(os.environ.get("LIBOS_HOME"))
    if place.url:  # its password stays where no tool may read. Without the file, calls are blocked.
        from libos.audit.keys import write_durably

        with closing(place.open()) as opened:
            write_durably(file := opened.home / "hook-url", os.fsencode(place.url))
        store += f'LIBOS_DATABASE_URL="$(cat {shlex.quote(str(file))} || echo lost)" '
    return store + shlex.join(words)


@contextmanager
def serving(home: Path) -> Iterator[None]:
    """The latest server of a store answers its hooks, on a socket that only this user can open."""
    import socketserver
    import threading

    class Handler(socketserver.StreamRequestHandler):
        timeout = hook.HOOK_SECONDS

        def handle(self) -> None:
            line = self.rfile.readline(20).strip()
            size = int(line) if line.isdigit() else 0
            if 0 < size < 2 * hook.HOOK_BYTES and len(request := self.rfile.read(size)) == size:
                self.wfile.write(hook.answer(home, request))

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads, request_queue_size = True, 128

    path = home / hook.SOCKET
    with Server(str(path), Handler, bind_and_activate=False) as server:
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            server.server_bind()
            path.chmod(0o600)
        except OSError as error:
            tell(f"Hooks will run without this server, which can't listen at {path}: {error}.")
            yield
            return
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield  # the file stays: it may be a later server's by then, and a dead one is ignored
        finally:
            server.shutdown()
