"""Claude Code's hook, and the Claude Agent SDK: `options = govern(options, "policy.yaml")`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from libos.adapters.claude.sandbox import sandbox_tools
    from libos.adapters.claude.sdk import govern

__all__ = ["govern", "sandbox_tools"]


def __getattr__(name: str) -> Any:
    """The hook starts for each event, and needs neither."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.sdk"), name)
