"""libos's sandboxed tools as an in-process MCP server."""

from typing import TYPE_CHECKING, Any

from libos.adapters import core

if TYPE_CHECKING:
    from claude_agent_sdk import ClaudeAgentOptions, McpSdkServerConfig


def sandbox_tools(*names: str) -> "McpSdkServerConfig":
    """For `mcp_servers`: those named, or all. Under `govern`, a stand-in answers each use."""
    from claude_agent_sdk import create_sdk_mcp_server, tool

    def listed(function: Any) -> Any:
        async def ungoverned(_: object) -> Any:
            return function()

        schema = function.__libos_builtin__.model_json_schema()
        return tool(function.__name__, function.__doc__, schema)(ungoverned)

    functions = core.sandbox_tools(*names)
    server = create_sdk_mcp_server("sandbox", tools=[*map(listed, functions)])
    vars(server["instance"])["libos"] = functions
    return server


def offered(options: "ClaudeAgentOptions") -> dict[str, Any]:
    """Their functions, by the names that Claude has for them."""
    servers: Any = options.mcp_servers if isinstance(options.mcp_servers, dict) else {}
    return {
        f"mcp__{name}__{function.__name__}": function
        for name, server in servers.items()
        for function in getattr(server.get("instance"), "libos", ())
    }
