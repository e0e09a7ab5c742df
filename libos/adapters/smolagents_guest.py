"""One step of a CodeAgent, inside the sandbox. The host sends this file's text and never runs it.

Every step has a fresh interpreter, so the variables travel from one to the next as a pickle that
only guests ever load. Nothing here confines anything.
"""

import ast
import base64
import io
import linecache
import pickle
import sys
import traceback
import types
import zlib
from functools import partial
from typing import Any

_scope: dict[str, Any] = {"__name__": "__main__"}


class _Answered(BaseException):
    """Passes through the model's own `except Exception`."""


def step(
    source: str, tools: dict[str, list[str]], cloudpickle: str, pickles: list[str]
) -> dict[str, Any]:
    module = sys.modules["cloudpickle"] = types.ModuleType("cloudpickle")
    exec(cloudpickle, vars(module))
    for text in pickles:
        _scope.update(_Loader(zlib.decompress(base64.b64decode(text)), _scope).load())
    _scope.update({name: partial(_call, name, inputs) for name, inputs in tools.items()})
    try:
        outcome = {"output": _evaluate(source)}
    except _Answered as answered:
        outcome = {"answer": answered.args[0]}
    except BaseException as error:
        outcome = {"error": _describe(error)}
    names = [name for name in _scope if name not in tools and name != "__builtins__"]
    return outcome | {"kept": _keep(module.Pickler, names)}


def _evaluate(source: str) -> str | None:
    """The text of the last expression, or of what the last statement assigned to a name."""
    filename = f"<step {zlib.crc32(source.encode()):x}>"  # functions outlive their step's lines
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    tree = ast.parse(source, filename)
    last: ast.expr = ast.Constant(None, lineno=1, col_offset=0)
    match tree.body:
        case [*_, ast.Expr(last)]:
            tree.body.pop()
        case [*_, ast.Assign([ast.Name(name)])]:
            last = ast.Name(name, ast.Load(), lineno=1, col_offset=0)
    exec(compile(tree, filename, "exec"), _scope)
    value = eval(compile(ast.Expression(last), filename, "eval"), _scope)
    return None if value is None else str(value)


def _call(name: str, inputs: list[str], /, *args: Any, **named: Any) -> Any:
    if len(args) == 1 and not named and type(args[0]) is dict and args[0].keys() <= {*inputs}:
        args, named = ((), args[0]) if args[0] else (args, named)
    if len(args) > len(inputs):
        raise TypeError(f"{name}() takes {len(inputs)} arguments, not {len(args)}")
    result = sys.modules["libos"].call(name, **dict(zip(inputs, args, strict=False)), **named)
    if name == "final_answer":
        raise _Answered(result)
    return result


def _describe(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename.startswith("<step")]
    return "".join(report.format(chain=False)).rstrip().encode(errors="backslashreplace").decode()


class _Loader(pickle.Unpickler):
    def __init__(self, data: bytes, scope: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._scope = scope

    def persistent_load(self, pid: Any) -> Any:
        return self._scope


def _keep(pickler: Any, names: list[str]) -> str:
    def dumps(*names: str) -> bytes | None:
        saver = pickler(file := io.BytesIO())
        saver.globals_ref[id(_scope)] = _scope  # so that a function sees later steps' variables
        saver.persistent_id = lambda value: "scope" if value is _scope else None
        try:
            saver.dump({name: _scope[name] for name in names})
            _Loader(file.getvalue(), {}).load()  # or no later step could start
        except Exception:
            return None
        return file.getvalue()

    if (data := dumps(*names)) is None:
        lost = [name for name in names if dumps(name) is None]
        print(f"[These variables can't be kept for the next step: {', '.join(lost)}]")
        data = dumps(*(name for name in names if name not in lost)) or pickle.dumps({})
    return base64.b64encode(zlib.compress(data, 1)).decode()
