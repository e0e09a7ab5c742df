"""`agentctl policy`: writing and trying a policy without running anything."""

from importlib import import_module

for _name in ("cases", "check", "diff", "explain", "learn", "packs", "shadow", "signing"):
    import_module(f"{__name__}.{_name}")
