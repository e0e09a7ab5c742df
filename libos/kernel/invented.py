"""A result that an operator makes up for a fork, in the form that its step would have recorded."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter

from libos.audit.records import Leaf
from libos.audit.values import freeze, pair, thaw
from libos.errors import BadInput, Unrecordable
from libos.kernel.history import Step
from libos.kernel.recorded import Recorded
from libos.kernel.state import State
from libos.kernel.tools import HostTool, _faults, exact


class _Form(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Function(_Form):
    name: str
    arguments: str


class _ToolCall(_Form):
    id: str
    type: Literal["function"] = "function"
    function: _Function


class _Message(_Form):
    role: Literal["assistant"] = "assistant"
    content: str | None = None
    tool_calls: list[_ToolCall] = []


class _Response(_Form):
    status: int = 200
    headers: list[tuple[str, str]] = []
    body: bytes = b""


class _Command(_Form):
    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""


class _Code(_Form):
    ok: bool = True
    stdout: str = ""
    stderr: str = ""
    error: str | None = None


def _fit(form: type[_Form], given: Any, text: str) -> dict[str, Any]:
    """Text alone stands for that one field."""
    return form.model_validate({text: given} if isinstance(given, str) else given).model_dump()


def _reply(given: Any) -> Any:
    message = _fit(_Message, given, "content")
    if not (calls := message.pop("tool_calls")):
        message["content"] = message["content"] or ""
    message |= {"tool_calls": calls} if calls else {}
    stop = "tool_calls" if calls else "end"
    return {"message": message, "stop": stop, "tokens": {"input": 0, "output": 0}}


def _command(given: Any) -> Any:
    ran = _fit(_Command, given, "stdout")
    streams = {f"{name}_bytes": ran.pop(name).encode() for name in ("stdout", "stderr")}
    return ran | streams | {"limit": None, "error": None, "peak": {}, "hidden": [], "notes": []}


def _as(hint: Any) -> Callable[[Any], Any]:
    return lambda given: TypeAdapter(hint).validate_python(given)


# By op, or by what a file call does. The others change state along with their record.
_FORMS: dict[str, Callable[[Any], Any]] = {
    "tool": lambda given: given,
    "model": _reply,
    "net": lambda given: _fit(_Response, given, "body"),
    "exec": _command,
    "code": lambda given: [*_fit(_Code, given, "stdout").values()],
    "fs.read read": _as(bytes),
    "fs.read list": _as(list[str]),
    "fs.read search": _as(list[dict[str, Any]]),
    "ask": _as(str),
    "recv": lambda given: [None, given],
    "wait": lambda given: given,
    "now": _as(float),
    "random": _as(float),
}


def outcome(
    state: State, step: Step, given: Any, tools: Mapping[str, HostTool]
) -> tuple[Leaf, bytes]:
    """The record that ends `step` with it. Inside a job."""
    request, which = Recorded(state, step), f"Step {step.number}"
    was, notes = state.records.read(step.outcome)[1] if step.outcome else (None, None)
    kind = f"fs.read {request.args.get('do')}" if step.op == "fs.read" else step.op
    if kind not in _FORMS:
        ops = ", ".join(dict.fromkeys(name.split()[0] for name in _FORMS))
        raise BadInput(f"{which} is {step.op}. A result can be replaced only for: {ops}.")
    if step.cancelled or step.lent or step.streams:
        raise BadInput(f"{which} was cancelled, streamed or performed elsewhere. Choose another.")
    if step.op == "model" and not step.failed and was and was.keys() != _reply("").keys():
        raise BadInput(f"{which} is a framework's own request, whose reply can't be replaced.")
    if step.refused:
        raise BadInput(
            f"{which} was not let through, so it can have no result. "
            f"Fork at step {step.number - 1} with another --policy."
        )
    tool = tools.get(request.target) if step.op == "tool" else None
    notes = notes if step.op == "tool" and isinstance(notes, dict) and "type" in notes else None
    try:
        if tool and (hint := tool.signature.return_annotation) is not tool.signature.empty:
            given = _as(hint)(given)
            notes = {"type": tool.returns_name} if tool.returns else None
        data = freeze(_FORMS[kind](given), "The result", exact)
        if tool and tool.returns:
            tool.rebuild(thaw(data), strict=True)
    except Unrecordable as error:
        raise BadInput(str(error)) from None
    except ValueError as error:
        faults = _faults(error).removeprefix(": ")
        raise BadInput(f"That can't be the result of step {step.number}: {faults}.") from None
    leaf = {"kind": "outcome", "step": step.number, "replaced": 1}
    return leaf | ({"messages": 1} if step.op == "model" else {}), pair(data, freeze(notes))
