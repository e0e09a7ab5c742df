"""libos's own sandboxed tools, as plain functions that any framework takes."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from libos.adapters.sessions import OPS
from libos.documents import unknown
from libos.errors import BadInput, Denied, ToolError
from libos.kernel.process import Process
from libos.tools.builtin import BUILTINS, Builtin
from libos.tools.results import explain, show
from libos.tools.turn import RECOVERABLE

OFFERED = {name: tool for name, tool in BUILTINS.items() if tool.op in OPS}


def sandbox_tools(*names: str) -> list[Callable[..., str]]:
    """Those named, or all. Each is judged as the op that it is, and not as a `tool`."""
    for name in names:
        if name not in OFFERED:
            raise BadInput(unknown("tool", name, OFFERED))
    return [_function(name, OFFERED[name]) for name in names or OFFERED]


def _function(name: str, tool: type[Builtin]) -> Callable[..., str]:
    def function(**_: Any) -> str:
        raise BadInput(f"{name} runs only in an agent that a libos adapter governs.")

    hints: dict[str, Any] = {}
    parameters = []
    for field, info in tool.model_fields.items():
        described = Field(description=info.description)
        hints[field] = (
            Annotated[info.annotation, described] if info.description else info.annotation
        )
        default = inspect.Parameter.empty if info.is_required() else info.default
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(field, kind, default=default, annotation=hints[field]))
    function.__name__ = function.__qualname__ = name
    function.__doc__ = " ".join((tool.__doc__ or "").split())
    function.__annotations__ = hints | {"return": str}
    vars(function)["__signature__"] = inspect.Signature(parameters, return_annotation=str)
    vars(function)["__libos_builtin__"] = tool
    return function


async def run(tool: type[Builtin], proc: Process, args: dict[str, Any]) -> str:
    """What a model can do something about is a ToolError, with the text for it."""
    try:
        return show(await tool.model_validate(args).run(proc))
    except Denied:
        raise
    except RECOVERABLE as error:
        raise ToolError(explain(error).removeprefix("Error: ")) from None
