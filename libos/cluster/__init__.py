"""Kernels on the nodes of a Ray cluster, sharing one PostgreSQL store."""
