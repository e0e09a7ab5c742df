"""\"Approve and remember\": the narrow rule that an approver is shown, and may let stand."""

from collections.abc import Sequence

from libos import limits
from libos.audit.records import Leaf
from libos.capabilities.action import Action
from libos.capabilities.arguments import MISSING, reach
from libos.kernel.call import Call
from libos.policy.rules import Rule

_OPS = ("tool", "exec", "net", "fs.read", "fs.write")
_PLAIN_WRITES = {"do", "data", "old", "new"}


def offer(call: Call, actions: Sequence[Action], ids: Sequence[str]) -> Leaf | None:
    """Its op and target, and the arguments that it fixes. None unless all that asked allow it."""
    policy = call.run.policy
    rules = [rule for rule in map(policy.rule, ids) if rule]
    if (
        call.op not in _OPS
        or len(rules) != len(ids)
        or len(ids) >= limits.DECIDING_RULES
        or any(rule.approval.remember is False for rule in rules)
        or (policy.system and policy.system.default == "defer")
        or any(action.op not in _OPS for action in actions)  # as for a tool that an agent wrote
    ):
        return None
    op, target, args = Action("exec", call.target, call.args) if call.op == "exec" else actions[0]
    if op == "fs.write":
        if call.args.get("do") not in ("write", "edit") or call.args.keys() - _PLAIN_WRITES:
            return None
        if not any(map(_looks_at_arguments, rules)):
            return {"op": op, "target": target, "args": {}, "others": "any"}
    listed = [rule.approval.remember for rule in rules]
    if not listed or True in listed or (policy.default == "defer" and len(actions) > 1):
        return {"op": op, "target": target, "args": dict(args), "others": "none"}
    fields = sorted({field for each in listed if isinstance(each, tuple) for field in each})
    found = {field: reach(args, field.split(".")) for field in fields}
    if any(value is MISSING for values in found.values() for value in values):
        return None
    many = {field for field in fields if not {"*", "$keys", "$values"}.isdisjoint(field.split("."))}
    fixed = {field: values if field in many else values[0] for field, values in found.items()}
    return {"op": op, "target": target, "args": fixed, "others": "any"}


def _looks_at_arguments(rule: Rule) -> bool:
    return bool(rule.selector.tests or rule.clause.terms)
