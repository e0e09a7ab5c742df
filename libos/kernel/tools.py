"""Host functions as tools: their effect, and how their arguments and results are checked."""

import dataclasses
import enum
import inspect
import types
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial, update_wrapper
from pathlib import PurePath
from typing import Annotated, Any, Literal, NotRequired, TypeVar, overload

from libos.audit.values import Simplify, freeze, thaw
from libos.errors import BadInput, InvalidCall, LibosError, Unrecordable
from libos.kernel.call import current
from libos.kernel.history import EXTERNAL, IDEMPOTENT, READ

Function = TypeVar("Function", bound=Callable[..., Any])
Effect = Literal["read", "idempotent", "external"]
_PLAIN = (Any, str, int, float, bool, bytes, None, type(None), list, dict, object)


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(*, effect: Effect = ..., name: str | None = ...) -> Callable[[Function], Function]: ...
def tool(function: Any = None, /, *, effect: str = EXTERNAL, name: str | None = None) -> Any:
    """Declare what repeating a function would do. The function itself stays as it is."""
    if effect not in (READ, IDEMPOTENT, EXTERNAL) or not (function is None or callable(function)):
        raise BadInput('Write @libos.tool(effect="read"), or "idempotent" or "external".')

    def declare(function: Function) -> Function:
        marked = function if inspect.isfunction(function) else _wrap(function)
        marked.__dict__["__libos_tool__"] = effect, name
        return typing.cast(Function, marked)

    return declare if function is None else declare(function)


def _wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """A bound method or a builtin takes no attributes of its own."""
    return update_wrapper(partial(function), function)


def idempotency_key() -> str:
    """Inside a tool: a key that is the same on every attempt of this call, and on no other."""
    call = current.get()
    if call is None:
        raise LibosError("idempotency_key() works only inside a tool that libos is running.")
    return call.step.nonce[:32]


def simplify(value: Any) -> Any:
    from pydantic import BaseModel
    from pydantic_core import to_jsonable_python

    if isinstance(value, BaseModel):
        return value.model_dump(by_alias=True, round_trip=True)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, typing.Iterator):  # which reading would use up
        raise TypeError
    return to_jsonable_python(value)


def exact(value: Any) -> Any:
    """For a value that is to be rebuilt: a model's unset fields stay unset, where they can."""
    from pydantic import BaseModel

    if isinstance(value, BaseModel):
        given = value.model_dump(by_alias=True, round_trip=True, exclude_unset=True)
        with suppress(ValueError):
            if type(value).model_validate(given) == value:
                return given
    return simplify(value)


def _differs(rebuilt: Any, value: Any) -> bool:
    """A NaN equals nothing, so then the text decides. A secret's text shows nothing of it."""
    return bool(rebuilt != value) and not (repr(rebuilt) == repr(value) and "nan" in repr(value))


def _is_plain(hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _is_plain(parts[0])
    if origin is Literal:
        return not any(isinstance(part, enum.Enum) for part in parts)
    if origin in (list, dict, typing.Union, types.UnionType):
        return all(map(_is_plain, parts))
    return any(hint is plain for plain in _PLAIN)


class HostTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        effect, name = getattr(function, "__libos_tool__", (EXTERNAL, None))
        inner = getattr(function, "func", function)  # of a partial
        self.function, self.effect = function, effect
        self.name: str = name or getattr(inner, "__name__", type(inner).__name__)
        self.is_async = inspect.iscoroutinefunction(function)
        self.process_parameter: str | None = None
        self.rich: set[str] = set()  # the parameters whose declared types aren't plain data
        try:
            self.signature = inspect.signature(function, eval_str=True)
            self._read_signature()
        except Exception as error:
            raise BadInput(f"{self.name} can't be a tool: {error}") from error

    def _read_signature(self) -> None:
        from pydantic import ConfigDict, Field, TypeAdapter
        from pydantic.fields import FieldInfo
        from typing_extensions import TypedDict

        fields: dict[str, Any] = {}
        extra: Literal["allow", "forbid"] = "forbid"
        for name, parameter in self.signature.parameters.items():
            hint = Any if parameter.annotation is parameter.empty else parameter.annotation
            default = parameter.default
            if parameter.kind is parameter.VAR_KEYWORD:
                extra = "allow"
            elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise TypeError(f"{name} can't be passed by name. Give it named parameters.")
            elif getattr(hint, "__module__", "") == "libos.kernel.process":
                self.process_parameter = name
            elif default is parameter.empty:
                fields[name] = hint
            elif isinstance(default, FieldInfo):
                fields[name] = Annotated[hint, default]
            elif _recordable(default):  # filled in before judging, so that rules see it
                fields[name] = Annotated[hint, Field(default=default)]
            else:
                fields[name] = NotRequired[hint]
            if name in fields and not _is_plain(hint):
                self.rich.add(name)
        arguments = typing.cast(Any, TypedDict)(self.name, fields)
        arguments.__pydantic_config__ = ConfigDict(extra=extra, arbitrary_types_allowed=True)
        self._arguments: TypeAdapter[Any] = TypeAdapter(arguments)
        self._validate = self._arguments.validator.validate_python
        self.returns: TypeAdapter[Any] | None = None
        self.returns_name = ""
        hint = self.signature.return_annotation
        if hint is not self.signature.empty and _has_class(hint):
            self.returns, self.returns_name = TypeAdapter(hint), _type_name(hint)

    def plain(self, args: dict[str, Any], how: Simplify = simplify) -> dict[str, Any]:
        """The arguments, with objects of the declared types as plain data."""
        return {
            name: thaw(freeze(value, name, how)) if name in self.rich else value
            for name, value in args.items()
        }

    def recordable(self, args: dict[str, Any]) -> dict[str, Any]:
        """The tool gets what is rebuilt from the record, so that has to be what was given."""
        plain = self.plain(args, exact)
        if objects := [name for name in self.rich & args.keys() if not _recordable(args[name])]:
            try:
                given, rebuilt = self._validate(args), self._validate(plain)
            except ValueError:
                return plain  # the gate checks it, and says what is wrong
            for name in objects:
                if _differs(rebuilt[name], given[name]):
                    raise Unrecordable(
                        f"{name} can't be recorded: this {type(args[name]).__name__} would not "
                        f"reach {self.name} as it is. A secret, an excluded field or a subclass "
                        "does that. Pass plain data, and let the tool look up the rest."
                    )
        return plain

    def check(self, args: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments to call the function with, and the same as plain data to judge."""
        try:
            checked = self._validate(args, strict=not self.rich)
        except ValueError as error:
            raise InvalidCall(f"The arguments don't fit {self.name}: {_faults(error)}.") from None
        return checked, self.plain(checked) if self.rich else checked

    def check_result(self, value: Any, data: bytes) -> None:
        rebuilt = self.rebuild(thaw(data), strict=True)
        if _differs(rebuilt, value) and not _recordable(value):  # plain data of its shape is fine
            kind = type(value).__name__
            raise Unrecordable(f"Its {kind} would not come back equal as {self.returns_name}.")

    def rebuild(self, value: Any, strict: bool) -> Any:
        """Unless `strict`, a value that doesn't fit, such as a person's word, stays as it is."""
        try:
            return self.returns.validate_python(value) if self.returns else value
        except ValueError as error:
            if not strict:
                return value
            fault = f"The result of {self.name} is no {self.returns_name}: {_faults(error)}."
            raise Unrecordable(fault) from None

    def describe(self) -> dict[str, Any]:
        documented = getattr(self.function, "func", self.function)
        description = inspect.getdoc(documented) or ""
        schema = self._arguments.json_schema()
        return {"name": self.name, "description": description, "parameters": schema}


def _recordable(value: Any) -> bool:
    try:
        freeze(value.value if isinstance(value, enum.Enum) else value)
    except Unrecordable:
        return False
    return True


def _has_class(hint: Any) -> bool:
    """Whether values of this type need it to be rebuilt from the log."""
    if parts := typing.get_args(hint):
        return any(map(_has_class, parts))
    return isinstance(hint, type) and (
        hasattr(hint, "__pydantic_core_schema__")
        or dataclasses.is_dataclass(hint)
        or issubclass(hint, enum.Enum | PurePath)
        or hasattr(hint, "_fields")
    )


def _type_name(hint: Any) -> str:
    """Without modules, which change with how a file was loaded."""
    if parts := typing.get_args(hint):
        return " ".join(_type_name(part) for part in parts if _has_class(part))
    return str(getattr(hint, "__name__", hint))


def _faults(error: Any) -> str:
    faults = error.errors()[:5]
    return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in faults)


_cached = lru_cache(maxsize=1024)(HostTool)


def host_tool(function: Callable[..., Any]) -> HostTool:
    if not callable(function):
        raise BadInput(f"A tool is a function, not {function!r}.")
    return _cached(function) if isinstance(function, typing.Hashable) else HostTool(function)


def by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, HostTool]:
    tools: dict[str, HostTool] = {}
    for each in map(host_tool, functions):
        if tools.setdefault(each.name, each).function != each.function:
            raise BadInput(f"Two tools are named {each.name}. Rename one: @libos.tool(name=...).")
    return tools
