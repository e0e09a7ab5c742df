"""What `agentctl serve` offers over HTTP."""
