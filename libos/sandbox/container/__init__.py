"""Run a real command under limits, in bubblewrap or in an OCI container."""
