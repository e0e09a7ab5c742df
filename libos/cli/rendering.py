"""Recorded values as JSON, and as text that can't steer a terminal or hide part of itself."""

import dataclasses
import math
import re
import time
from typing import Any

import libos
from libos.console.phrases import TITLES, length, quorums
from libos.console.visible import is_plain, spelt

_JOINERS = "\u200c\u200d"  # Persian and emoji need them, and they reorder nothing
_INTEGER_BITS = 14_000  # Python reads and writes no more than 4,300 decimal digits


def harmless(text: str) -> str:
    """Control and direction characters become escapes. Line feeds and tabs stay."""
    return text if text.isprintable() else re.sub(r"[^\t\n -~]", _defuse, text)


def _defuse(match: re.Match[str]) -> str:
    from unicodedata import category

    kind = category(char := match[0])
    acts = kind in ("Cc", "Cf", "Cs", "Zl", "Zp") and char not in _JOINERS
    return ascii(char)[1:-1] if acts else char


def one_line(text: str) -> str:
    return harmless(text).replace("\n", r"\n").replace("\t", r"\t")


def brief(text: str, most: int = 200) -> str:
    return one_line(text if len(text) <= most else f"{text[:most]}...")


def exact(value: Any) -> str:
    """A Python literal, in which characters that take up no room are spelt out too."""
    try:
        text = repr(value)
    except ValueError:  # an integer with too many digits
        text = to_json(value)
    return spelt(text)


def action(op: str, target: str) -> str:
    is_word = target and " " not in target and exact(target) == f"'{target}'"
    return f"{op} {target if is_word else exact(target)}" if target else op


def step_row(step: "libos.StepReport") -> tuple[object, ...]:
    text = "  " * bool(step.parent) + brief(action(step.op, step.target))
    if step.op != "model":
        args = (f"{name}={brief(exact(value), 40)}" for name, value in step.args.items())
        text += brief("".join(f" {each}" for each in args), 120)
    text = "[invented result] " * step.replaced + text
    text += f" (answered by {step.by})" if step.by else ""
    if step.shadow:
        text += f" [shadow: {' '.join([step.shadow['verdict'], *step.shadow['rules']])}]"
    text += f" [risk {step.risk:.1f}]" if step.risk else ""
    text += f" -> {brief(step.error)}" if step.error else ""
    return step.step, step.verdict, step.outcome, ",".join(step.rules), text


def replaced_text(it: dict[str, Any]) -> str:
    """One of a report's `replaced`."""
    if it["what"] == "result":
        return f"the result of step {it['step']} is invented, by fork {it['fork']}"
    return f"the {it['what']} is {brief(exact(it['value']))}, from fork {it['fork']} on"


def request_text(request: "libos.Request") -> str:
    """The whole action. Nothing in it can pass for a line of ours."""
    lines = [
        f"{TITLES[request.kind]} {request.id}, for step {request.step} of "
        f"{one_line(request.name)} ({request.pid})",
        *([f"  {one_line(request.reason)}"] if request.reason else []),
        f"  {action(request.op, request.target)}",
    ]
    for name, value in request.args.items():
        label = name if name.isascii() and name.isidentifier() else exact(name)
        block = value.split("\n") if isinstance(value, str) else []
        if len(block) > 1 and is_plain(value):
            lines += [f"    {label}:", *(f"      | {line}" for line in block)]
        else:
            lines.append(f"    {label}: {exact(value)}")
    lines += [f"  Labels: {', '.join(request.labels)}"] if request.labels else []
    lines += [f"  Approvers: {needs_text(request)}"] if request.needs else []
    lines += [f"  Remember: {standing_text(request.remember)}"] if request.remember else []
    return spelt("\n".join(lines))


def needs_text(request: "libos.Request") -> str:
    so_far = f" So far: {one_line(', '.join(request.approvers))}." if request.approvers else ""
    return f"it takes {quorums(request.needs)}, other than whoever asked.{so_far}"


def standing_text(rule: dict[str, Any]) -> str:
    fixed = ", ".join(f"{exact(name)}: {exact(value)}" for name, value in rule["args"].items())
    which = (
        "these very arguments" if len(fixed) > 200 and rule["others"] == "none" else f"{{{fixed}}}"
    )
    if rule["others"] == "any":
        which = f"{which} and any other arguments" if fixed else "any arguments"
    what = action(rule["op"], rule["target"])
    return f"{what} with {which}, in this process, for {length(rule['seconds'])}"


def result_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return to_json(value, indent=2, ensure_ascii=False)


def local_time(milliseconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(milliseconds / 1000))


def to_json(value: Any, **options: Any) -> str:
    import json

    return json.dumps(_plain(value), allow_nan=False, **options)


def fields(report: Any) -> dict[str, Any]:
    return {field.name: getattr(report, field.name) for field in dataclasses.fields(report)}


def _plain(value: Any) -> Any:
    match value:
        case None | str():
            return value
        case int():
            return value if value.bit_length() <= _INTEGER_BITS else hex(value)
        case float():
            return value if math.isfinite(value) else str(value)
        case bytes():
            from base64 import b64encode

            return {"base64": b64encode(value).decode()}
        case dict():
            named = {_key(key): item for key, item in value.items()}
            if len(named) < len(value):  # such as 1 and "1"
                return _plain([*value.items()])
            return {key: _plain(item) for key, item in named.items()}
        case list() | tuple():
            return [*map(_plain, value)]
        case set() | frozenset():
            return sorted(map(_plain, value), key=repr)
    if dataclasses.is_dataclass(value):
        return _plain(fields(value))
    if hasattr(value, "total_seconds"):
        return value.total_seconds()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _key(key: Any) -> str:
    return plain if isinstance(plain := _plain(key), str) else to_json(plain)


def applied_text(paths: list[str], verb: str) -> str:
    """A line per path, but one for all of git's own data."""
    own = [path for path in paths if "/.git/" not in f"/{path}/"]
    lines = [f"{verb} {one_line(path)}" for path in own]
    if git := len(paths) - len(own):
        lines.append(f"{verb} {git} of git's own files")
    return "\n".join(lines)
