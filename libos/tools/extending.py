"""The tools with which a model extends itself."""

from libos.tools.builtin import Builtin

TOOLS: dict[str, type[Builtin]] = {}
