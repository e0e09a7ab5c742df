"""The signed, append-only log and the store that holds it."""
