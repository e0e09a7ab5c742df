"""libos's own sandboxed tools as a server. Each is judged as the op that it is."""

import secrets

from libos.adapters import sandbox
from libos.adapters.mcp import wire
from libos.adapters.mcp.calls import Guard, said
from libos.adapters.mcp.config import Server
from libos.adapters.mcp.link import Link
from libos.adapters.mcp.wire import Json, Send, part
from libos.audit.values import canonical
from libos.errors import Deferred, ToolError
from libos.tools.handles import Shelf
from libos.tools.toolbox import Toolbox, read_catalog

NAME = "libos"


class Builtin(Link):
    is_ours = True

    def __init__(self, guard: Guard) -> None:
        super().__init__(NAME, Server(), lambda *_: None)
        self._guard = guard

    async def ask(self, message: Json, send: Send | None = None) -> Json:
        proc, params = self._guard.proc, part(message, "params")
        result: Json = {"capabilities": {"tools": {}}}
        match message["method"]:
            case "initialize":
                version = params.get("protocolVersion")
                version = version if version in wire.HANDSHAKES else wire.HANDSHAKE
                result |= {"protocolVersion": version, "serverInfo": wire.LIBOS}
            case "server/discover":
                result |= {"supportedVersions": [wire.STATELESS], **_UNCACHED}
            case "tools/list":
                specs = Toolbox(await read_catalog(proc), Shelf(0)).specs
                offered = [spec for spec in specs if spec["name"] in sandbox.OFFERED]
                for spec in offered:
                    spec["inputSchema"] = spec.pop("parameters")
                result = {"tools": offered, **_UNCACHED}
            case "tools/call":
                result = await self._call(params["name"], part(params, "arguments"))
            case "ping":
                result = {}
            case method:
                return wire.Fault(wire.NO_METHOD, f"There is no method {method}.").reply()
        return wire.success(wire.complete(message, result))

    async def _call(self, name: str, args: Json) -> Json:
        """A command whose changes wait for approval has run, and its key keeps that to once."""
        guard, identity = self._guard, canonical([name, args])
        key = guard.keys.pop(identity, None) or secrets.token_hex(8)
        try:
            text = await sandbox.run(sandbox.OFFERED[name], guard.proc.keyed(key), args)
        except Deferred:
            guard.keys[identity] = key
            raise
        except ToolError as error:
            return said(str(error), failed=True)
        return guard.fit(said(text, failed=False), is_tools=True)


_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}
