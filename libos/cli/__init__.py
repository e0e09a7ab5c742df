"""agentctl. The kernel and other slow imports wait until a command needs them."""

import atexit
import gc
import sys
from importlib import import_module

# Importing one of these registers its commands, in the order that --help lists them.
_MODULES = (
    "init",
    "running",
    "sandboxed",
    "serving",
    "mcp",
    "hooking",
    "listing",
    "inspecting",
    "questions",
    "requests",
    "control",
    "files",
    "memory",
    "database",
    "cluster",
    "doctor",
    "tokens",
    "audit",
    "keys",
    "backups",
    "erasing",
    "exports",
    "policy",
)


def main() -> None:
    # Imports make many objects and no garbage, and nothing needs collecting on the way out.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if sys.argv[1:3] == ["hook", "claude"]:
        import_module("libos.cli.hook").shortcut(sys.argv[3:])
    try:
        from libos.cli.commands import app

        for name in _MODULES:
            import_module(f"libos.cli.{name}")
        app(prog_name="agentctl")
    except KeyboardInterrupt:
        sys.exit(130)
