"""Agent frameworks, the MCP gateway and the coding-agent hook."""
