"""The MCP gateway. It relays raw JSON-RPC, so that what it doesn't judge passes as it came."""
