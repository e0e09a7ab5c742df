"""A smolagents tool or managed agent on its way through the gate, from either kind of agent."""

import io
from dataclasses import dataclass
from inspect import signature
from typing import Any

from PIL import Image
from smolagents import FinalAnswerTool, MultiStepAgent, PythonInterpreterTool, Tool
from smolagents.agent_types import AgentType, handle_agent_output_types
from smolagents.tools import validate_tool_arguments

from libos.adapters import core
from libos.errors import BadInput, InvalidCall
from libos.tools.toolbox import _simple


@dataclass
class _Picture:
    png: bytes


def sandbox_tools(*names: str) -> list[Tool]:
    """libos's own tools: those named, or all."""
    return [_tool(function) for function in core.sandbox_tools(*names)]


def _tool(function: Any) -> Tool:
    schema = function.__libos_builtin__.model_json_schema()
    inputs = {
        name: {"description": "", **_simple(entry)}
        | ({"nullable": True} if "default" in entry else {})
        for name, entry in schema["properties"].items()
    }
    fields = {"name": function.__name__, "description": function.__doc__, "inputs": inputs}
    fields |= {"output_type": "string", "skip_forward_signature_validation": True}
    return type("SandboxTool", (Tool,), {**fields, "forward": staticmethod(function)})()


def check_tool(tool: Any) -> None:
    if isinstance(tool, PythonInterpreterTool):
        raise BadInput(
            f"libos can't gate {tool.name}: it runs code outside the sandbox. Use "
            'sandbox_tools("run_python") in its place, and leave out add_base_tools.'
        )


def arguments_of(tool: Any, given: Any) -> dict[str, Any]:
    """All that the tool will get, with its defaults."""
    args = given if isinstance(given, dict) else dict(zip(tool.inputs, [given], strict=False))
    try:
        validate_tool_arguments(tool, args)
    except (ValueError, TypeError) as error:
        raise InvalidCall(f"{error}.") from None
    for name, parameter in signature(getattr(tool, "forward", tool)).parameters.items():
        if name in tool.inputs and parameter.default is not parameter.empty:
            args = {name: parameter.default} | args
    return {name: _plain(args[name]) for name in tool.inputs if name in args}


def call(turn: core.Turn, tool: Any, args: dict[str, Any], typed: bool = False, **how: Any) -> Any:
    """`typed` gives the result as one of smolagents' own types."""
    pictures = {name: _rich(it) for name, it in args.items() if isinstance(it, _Picture)}

    def run(judged: dict[str, Any]) -> Any:
        return _plain(tool(**judged | pictures))

    declared = getattr(tool, "forward", None)
    if getattr(declared, "__func__", None) is FinalAnswerTool.forward:  # which only returns it
        result = args["answer"]
    else:
        effect = "idempotent" if isinstance(tool, MultiStepAgent) else None  # its calls have keys
        result = turn.call_sync(
            tool.name, args, run, declared=declared, effect=effect, shown=str, **how
        )
    return handle_agent_output_types(_rich(result), tool.output_type) if typed else result


def _plain(value: Any) -> Any:
    value = value.to_raw() if isinstance(value, AgentType) else value
    if not isinstance(value, Image.Image):
        return value
    value.save(file := io.BytesIO(), "PNG")
    return _Picture(file.getvalue())


def _rich(value: Any) -> Any:
    return Image.open(io.BytesIO(value.png)) if isinstance(value, _Picture) else value
