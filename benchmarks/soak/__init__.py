"""`agentctl serve` under a mixed load for many minutes, to see that nothing in it grows."""
