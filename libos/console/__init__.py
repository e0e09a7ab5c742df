"""The HTTP server of `agentctl serve`."""
