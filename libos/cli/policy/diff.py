"""Whether a change to a policy lets more through."""

import json
import shlex
from typing import TYPE_CHECKING, Annotated, Any

import libos
from libos.cli.commands import FAILED, FINE, command
from libos.cli.output import emit
from libos.cli.parameters import argument
from libos.cli.policy.check import Images, Lists, System, tools_of
from libos.cli.policy.group import policy

if TYPE_CHECKING:
    from libos.policy.tools.widening import Finding
    from libos.policy.tools.witnesses import Witness


@command(policy)
def diff(
    old: Annotated[str, argument("OLD", "The policy as it was.")],
    new: Annotated[str, argument("NEW", "The policy as it is to be.")],
    images: Images = None,
    lists: Lists = None,
    system: System = False,
) -> int:
    """Show what NEW allows that OLD didn't. Exits 1 unless it is proved to be no wider."""
    from libos.policy.tools.widening import compare

    before, after = (libos.Policy.load(file, system=system) for file in (old, new))
    tools = tools_of(images, lists)
    findings = compare(before, after, [each.name for each in tools.known if tools.complete])
    findings.sort(key=lambda each: each.status != "wider")
    wider = sum(each.status == "wider" for each in findings)
    result = "wider" if wider else "unknown" if findings else "no wider"
    summary = {
        "wider": f"{new} is wider than {old}: {wider} shown, and {len(findings) - wider} unknown.",
        "unknown": f"It is unknown whether {new} is wider than {old}. Review the above.",
        "no wider": f"{new} is no wider than {old}.",
    }[result]
    shown = [_plain(each, new) for each in findings]
    emit(
        {"ok": not findings, "result": result, "findings": shown},
        "\n".join([*map(_text, shown), summary]),
    )
    return FAILED if findings else FINE


def _plain(finding: "Finding", file: str) -> dict[str, Any]:
    status, place, message, run = finding
    found: dict[str, Any] = {"status": status, "place": place, "message": message}
    if run:
        action = dict(zip(("op", "target", "args"), run.steps[-1], strict=False))
        found |= {"was": run.was, "now": run.now, "action": action}
        found |= {"command": _command(run, file), "case": _case(run)}
    return found


def _command(run: "Witness", file: str) -> str | None:
    """None for what `eval` can't be told."""
    step = run.steps[-1]
    if (
        len(run.steps) > 1
        or step.times > 1
        or any(type(it) is not str for it in run.context.values())
    ):
        return None
    options = {"op": step.op, "target": step.target, "args": step.args and json.dumps(step.args)}
    pairs = [*options.items(), ("image", run.image), ("goal", run.goal)]
    pairs += [("context", f"{name}={value}") for name, value in run.context.items()]
    words = (
        word
        for name, value in pairs
        if value or name == "target"
        for word in (f"--{name}", str(value))
    )
    return shlex.join(["agentctl", "policy", "eval", file, *words])


def _case(run: "Witness") -> dict[str, Any]:
    """For `policy test`. It passes under the old policy."""
    process = {key: it for key in ("image", "goal", "context") if (it := getattr(run, key))}
    steps: list[dict[str, Any]] = []
    for at, step in enumerate(run.steps):
        action = {"op": step.op, "target": step.target} | ({"args": step.args} if step.args else {})
        steps += [{"wait": f"{step.wait / 1000:.12g}s"}] * bool(step.wait)
        if step.elsewhere:
            steps.append({"start": "other", **process})
            action["by"] = "other"
        earlier = step.times - (at == len(run.steps) - 1)
        more = {"approved": True} | ({"repeat": earlier} if earlier > 1 else {})
        steps += [action | more | ({} if step.result is None else {"result": step.result})] * bool(
            earlier
        )
    return {"name": "no wider", **process, "steps": [*steps, action | {"expect": run.verdict}]}


def _text(found: dict[str, Any]) -> str:
    lines = [f"{found['place']}: {found['status']}: {found['message']}"]
    if "case" in found:
        lines.append(f"  was: {found['was']}; now: {found['now']}")
        if found["command"]:
            lines.append(f"  {found['command']}")
        else:
            case = {**found["case"]}
            steps = case.pop("steps")
            lines += ["  cases:", f"  - name: {case.pop('name')}"]
            lines += [f"    {key}: {json.dumps(value)}" for key, value in case.items()]
            lines += ["    steps:", *(f"    - {json.dumps(step)}" for step in steps)]
    return "\n".join(lines)
