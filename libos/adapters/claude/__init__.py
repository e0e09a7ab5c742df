"""Claude Code's hook, and the Claude Agent SDK: `options = govern(options, "policy.yaml")`."""

from libos.adapters.claude.sandbox import sandbox_tools
from libos.adapters.claude.sdk import govern

__all__ = ["govern", "sandbox_tools"]
