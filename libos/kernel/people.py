"""Who may approve what."""

import getpass
import os
from collections.abc import Iterable, Sequence

from libos.capabilities.globs import fold
from libos.errors import BadInput
from libos.kernel.state import State
from libos.policy.policy import Policy
from libos.policy.rules import ANYONE, Approval


def who(by: str | None) -> str:
    if by is not None and not (isinstance(by, str) and by.strip()):
        raise BadInput("`by` names the person who decides. Leave it out for the current user.")
    try:
        return by or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


def key(name: object) -> str:
    return fold(str(name).strip())


def requesters(state: State) -> set[str]:
    """The account that started its tree, and the person that its context says it acts for."""
    named = (state.spec["user"], state.spec["context"].get("user"))
    return {key(name) for name in named if name is not None}


def demands(policy: Policy, rules: Iterable[str]) -> list[Approval]:
    return [rule.approval for rule in map(policy.rule, rules) if rule] or [ANYONE]


def lifetime(asked: Sequence[Approval]) -> int:
    """In ms: that of the rule that names the shortest."""
    return min(each.expires for each in asked)


def unmet(state: State, asked: Sequence[Approval], approvers: Iterable[str]) -> list[Approval]:
    people = {*map(key, approvers)} - requesters(state)
    return [each for each in asked if each.role and len(each.members & people) < each.quorum]


def check_approver(state: State, asked: Sequence[Approval], by: str, before: list[str]) -> None:
    roles = " or ".join(dict.fromkeys(each.role for each in asked if each.role))
    if not roles:
        return
    if key(by) in requesters(state):
        raise BadInput(f"{by} asked for this, so someone else of {roles} has to approve it.")
    if not any(key(by) in each.members for each in asked):
        raise BadInput(f"{by} is not one of {roles}, who alone can approve this.")
    if key(by) in map(key, before):
        raise BadInput(f"{by} has approved this already. It waits for another of {roles}.")
