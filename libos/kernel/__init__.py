"""The gate, processes, approvals and replay."""
