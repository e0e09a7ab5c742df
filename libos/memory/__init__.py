"""Workspaces: snapshots of a folder, branches of them, and the way back to the folder."""
