"""libos runs AI agents the way an operating system runs programs.

Names are imported on first use, so that `import libos` costs next to nothing.
"""

from importlib import import_module

TYPE_CHECKING = False  # `typing` alone takes as long to import as Python to start
if TYPE_CHECKING:
    from typing import Any

    from libos.capabilities.action import Action
    from libos.errors import (
        BadInput,
        BudgetExceeded,
        Conflict,
        Deferred,
        Denied,
        Diverged,
        Erased,
        InvalidCall,
        LibosError,
        ModelError,
        NetError,
        ProcessError,
        SandboxError,
        Stopped,
        StoreError,
        Tampered,
        ToolError,
        Unrecordable,
    )
    from libos.kernel.approvals import Request
    from libos.kernel.kernel import Kernel
    from libos.kernel.process import Process
    from libos.kernel.reports import Report, StepReport
    from libos.kernel.run import Watch
    from libos.kernel.tools import idempotency_key, tool
    from libos.policy.policy import Policy

_MODULES = {
    "Action": "capabilities.action",
    "Kernel": "kernel.kernel",
    "Policy": "policy.policy",
    "Process": "kernel.process",
    "Report": "kernel.reports",
    "Request": "kernel.approvals",
    "StepReport": "kernel.reports",
    "Watch": "kernel.run",
    "idempotency_key": "kernel.tools",
    "tool": "kernel.tools",
}

__all__ = [
    "Action",
    "BadInput",
    "BudgetExceeded",
    "Conflict",
    "Deferred",
    "Denied",
    "Diverged",
    "Erased",
    "InvalidCall",
    "Kernel",
    "LibosError",
    "ModelError",
    "NetError",
    "Policy",
    "Process",
    "ProcessError",
    "Report",
    "Request",
    "SandboxError",
    "StepReport",
    "Stopped",
    "StoreError",
    "Tampered",
    "ToolError",
    "Unrecordable",
    "Watch",
    "idempotency_key",
    "tool",
]


def __getattr__(name: str) -> "Any":
    if name not in __all__:
        raise AttributeError(f"module 'libos' has no attribute {name!r}")
    module = import_module(f"libos.{_MODULES.get(name, 'errors')}")
    value = globals()[name] = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return [*{*globals(), *__all__}]
