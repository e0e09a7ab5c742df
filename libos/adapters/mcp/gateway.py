"""The gateway as one attached process, which serves stdio or HTTP until it is told to stop."""

import asyncio
import os
import secrets
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from libos import limits
from libos.adapters.mcp import wire
from libos.adapters.mcp.calls import Guard
from libos.adapters.mcp.config import TOKEN, Config
from libos.adapters.mcp.judged import Request
from libos.adapters.mcp.session import Session
from libos.errors import BadInput
from libos.kernel.kernel import Kernel


def workspace_of(config: Config) -> str | None:
    """The current folder, unless a reference server works elsewhere. Never a whole home unasked."""
    if config.workspace:
        return config.workspace
    here = Path.cwd()
    named = next(filter(None, (server.folder for server in config.servers.values())), None)
    if Path.home().resolve().is_relative_to(here):
        return named
    return named if named and not Path(named).is_relative_to(here) else str(here)


def grants_of(config: Config, urls: Sequence[str]) -> list[wire.Json]:
    """Left out, they leave it to the policy. But a sandbox reaches only the URLs that are named."""
    usual: list[wire.Json] = [{"op": ["tool", "fs.read", "fs.write"]}]
    usual += [{"op": ["exec", "code"] if config.builtin else "net"}]
    given = usual if config.grants is None else config.grants
    return [*given, *({"op": "net", "target": url} for url in urls)]


async def serve(
    config: Config,
    file: str | None,
    tell: Callable[[str], None],
    *,
    session: str | None = None,
    urls: Sequence[str] = (),
    context: wire.Json | None = None,
    listen: str | None = None,
    hosts: Sequence[str] = (),
) -> None:
    root = workspace_of(config)
    if config.builtin and (root is None or "libos" in config.servers):
        raise BadInput("libos's own tools need a --workspace, and no other server named libos.")
    for folder in filter(None, [root]):
        if not os.path.isdir(folder):
            raise BadInput(f"The workspace {folder} is not a folder.")
    async with Kernel(config.policy) as kernel:
        proc = kernel.attach(
            session or "mcp",
            grants=grants_of(config, urls),
            budget=config.budget,
            context=context,
            workspace=root if config.builtin else None,
            session=bool(session),
            on_defer="raise",
        )
        async with proc:
            stop, guard = asyncio.Event(), Guard(proc, config, file, root)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            names = ", ".join([*config.servers, *["libos"] * config.builtin])
            tell(f"Process {proc.pid} is the gateway to {names}. Workspace: {root or 'none'}")
            try:
                await (_http(guard, stop, tell, listen, hosts) if listen else _stdio(guard, stop))
            finally:
                if remote := sys.modules.get("libos.adapters.mcp.remote"):
                    await asyncio.gather(*remote.closing)
            if config.builtin and kernel.show(proc.pid).changed:
                tell(f"Its files are on a branch. See `agentctl diff {proc.pid}`, and `apply`.")
            if not session:  # nobody could use an approval that came later
                proc.close()


async def _stdio(guard: Guard, stop: asyncio.Event) -> None:
    def heard(raw: bytes | None) -> None:
        try:
            if raw is None or not raw.isspace():
                session.receive(Request(wire.parse(raw), pipes.send))
        except wire.Fault as fault:
            pipes.send(fault.reply())

    def push(message: wire.Json) -> None:
        pipes.send(message)

    async def finish() -> None:
        await ended.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.MCP_LAST_SECONDS):
                while session.tasks or pipes.unsent:
                    await asyncio.sleep(0.02)
        stop.set()

    sink, ended = os.dup(1), asyncio.Event()
    os.dup2(2, 1)  # nothing else may write to the client
    try:
        pipes = wire.Pipes(0, sink, heard, ended.set)
    except PermissionError:
        raise BadInput(
            "The gateway's stdin must be a pipe from an MCP client. Or --listen."
        ) from None
    session, finishing = Session(guard, push), asyncio.create_task(finish())
    try:
        await stop.wait()
    finally:
        finishing.cancel()
        pipes.close()
        os.set_blocking(sink, True)
        await session.close()


async def _http(
    guard: Guard, stop: asyncio.Event, tell: Callable[[str], None], at: str, hosts: Sequence[str]
) -> None:
    try:
        import uvicorn
    except ImportError:
        raise BadInput("--listen needs the mcp extra: pip install 'libos[mcp]'.") from None
    from libos.adapters.mcp.listener import Listener, bind

    token = os.environ.get(TOKEN) or secrets.token_urlsafe(32)
    if len(token) < limits.MCP_TOKEN_CHARS:
        raise BadInput(f"{TOKEN} must have at least {limits.MCP_TOKEN_CHARS} characters.")
    with bind(at) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host, port = sock.getsockname()[:2]
        listener = Listener(guard, token, [host, *hosts])
        options = {"lifespan": "off", "ws": "none", "log_config": None, "access_log": False}
        server = uvicorn.Server(uvicorn.Config(listener, timeout_graceful_shutdown=1, **options))  # type: ignore[arg-type]
        server.capture_signals = nullcontext  # type: ignore[assignment,method-assign]
        serving = asyncio.create_task(server.serve([sock]))
        shown = f"${TOKEN}" if os.environ.get(TOKEN) else token
        tell(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}/mcp/{shown}")
        try:
            await stop.wait()
        finally:
            server.should_exit = True
            await listener.close()
            await serving
