"""`mcp`: a gateway in front of MCP servers."""

from typing import Annotated, Any

import libos
from libos.cli.arguments import Context, parse_pairs
from libos.cli.commands import app, command
from libos.cli.output import tell
from libos.cli.parameters import argument, flag, option


@command(app, passes_through=True)
def mcp(
    words: Annotated[list[str] | None, argument("-- SERVER", "A command, or a URL.")] = None,
    config: Annotated[str | None, option("FILE", "Several servers, as YAML or JSON.")] = None,
    policy: Annotated[str | None, option("FILE", "The policy.")] = None,
    name: Annotated[str | None, option("NAME", "The server's name in rules and pins.")] = None,
    workspace: Annotated[str | None, option("FOLDER", "Where rules' paths start.")] = None,
    sandbox: Annotated[bool, flag("Run SERVER in the sandbox.")] = False,
    builtin: Annotated[bool, flag("Serve libos's own sandboxed tools.")] = False,
    allow_net: Annotated[
        list[str] | None, option("URL", "For a sandbox, or a private host.")
    ] = None,
    wait: Annotated[str | None, option("TIME", "How long a call waits for approval.")] = None,
    session: Annotated[
        str | None, option("NAME", "Keep one process, with its approvals, across runs.")
    ] = None,
    context: Context = None,
    listen: Annotated[str | None, option("[HOST:]PORT", "Serve HTTP instead of stdio.")] = None,
    allow_host: Annotated[list[str] | None, option("NAME", "Another Host or Origin.")] = None,
) -> None:
    """Put MCP servers behind the gate."""
    import asyncio
    import logging

    from libos.adapters.mcp import config as configs
    from libos.adapters.mcp.gateway import serve

    if bool(words) == bool(config) and (words or not builtin):
        raise libos.BadInput("Give one server after --, or several with --config FILE.")
    if (name or sandbox) and not words:
        raise libos.BadInput("--name and --sandbox are for a server after --.")
    settings, urls = configs.read(config) if config else configs.Config(), allow_net or []
    if words:
        confined = sandbox and ([f"--allow-net={url}" for url in urls] or True)
        settings.servers = configs.from_words(words, name, confined)
    settings.builtin |= builtin
    settings.policy = policy or settings.policy
    settings.workspace = workspace or settings.workspace
    settings.wait = settings.wait if wait is None else configs.seconds(wait)

    class Telling(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tell(record.getMessage(), "yellow")

    logging.getLogger("libos").addHandler(Telling(logging.WARNING))
    facts = parse_pairs("--context", context)
    options: Any = {"session": session, "urls": urls, "context": facts, "listen": listen}
    asyncio.run(serve(settings, config, tell, hosts=allow_host or (), **options))
