"""Actions, the patterns that match them, and grants. Nothing here does I/O."""
