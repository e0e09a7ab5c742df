"""Bearer tokens. Each is a process that never runs, whose first record has the token's hash.

So its grants, budget and policy are a process's, its sessions are its children and share them, and
to kill it is to revoke it.
"""

import hmac
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from libos.documents import unknown
from libos.errors import BadInput
from libos.kernel import index, lifecycle, policies
from libos.kernel.attaching import Attaching
from libos.kernel.journal import Journal
from libos.kernel.kernel import Kernel
from libos.kernel.state import State

ROLES = ("agent", "executor", "approver", "auditor", "admin")
PREFIX = "token:"
_TOKENS = "name > 'token:' AND name < 'token;'"


@dataclass(frozen=True)
class Holder:
    id: str
    name: str
    roles: list[str]
    tenant: str | None
    all_tenants: bool
    expires: int
    state: str
    """live, paused, expired or revoked."""
    separate_sessions: bool = False
    """Whether the operator vouches that its sessions are conversations that share nothing."""

    def sees(self, context: Mapping[str, Any]) -> bool:
        return self.all_tenants or context.get("tenant") == self.tenant


def create(
    kernel: Kernel,
    name: str,
    roles: Sequence[str],
    lasts: int,
    *,
    tenant: str | None = None,
    all_tenants: bool = False,
    separate_sessions: bool = False,
    grants: lifecycle.Specs = (),
    budget: Mapping[str, Any] | None = None,
    context: Mapping[str, Any] | None = None,
) -> tuple[Holder, str]:
    """It `lasts` this many ms, and has the kernel's policy. The token is never given again."""
    _check(name, tenant, roles, all_tenants, bool(grants))
    if separate_sessions and "agent" not in roles:
        raise BadInput("--separate-sessions is for a token with the role agent.")
    if {"user", "tenant"} & {*(context or ())}:
        raise BadInput("The context's `user` is the token's name, and its `tenant` is --tenant.")
    facts = {**(context or {}), "user": name} | ({"tenant": tenant} if tenant else {})
    spec = Attaching(PREFIX + name, {}, grants, budget, facts, None, "new", {})._spec
    policy, secret = policies.for_start(kernel._policy), secrets.token_hex(32)
    journal = kernel._journal()
    token = {"hash": _hash(secret), "roles": [*dict.fromkeys(roles)], "all_tenants": all_tenants}
    spec |= {"goal": "", "token": token | {"lasts": lasts, "separate": separate_sessions}}

    def job(record: Any) -> Holder | None:
        journal.make_durable()
        return _holder(journal, lifecycle.start(journal, record, policy))

    with lifecycle.prepared(journal, spec, policy) as record:
        if not (holder := journal.write(job, record)):
            raise RuntimeError("A token's process has no token")
    return holder, f"libos_{holder.id}_{secret}"


def _check(name: str, tenant: str | None, roles: Sequence[str], wide: bool, grants: bool) -> None:
    for what, text in (("name", name), ("tenant", tenant)):
        if text is not None and not re.fullmatch(r"\w[\w.@+-]{0,99}", text):
            raise BadInput(f"A token's {what} is up to 100 letters, digits and .@+-, not {text!r}.")
    for role in roles or [""]:
        if role not in ROLES:
            raise BadInput(unknown("role", role, ROLES))
    if "agent" in roles and {"approver", "admin"} & {*roles}:
        raise BadInput("A token that submits actions can't approve them. Make two tokens.")
    if wide and (tenant or "agent" in roles):
        raise BadInput("--all-tenants goes with neither --tenant nor the role agent.")
    if grants != ("agent" in roles):
        raise BadInput("An agent's token needs grants, and no other has any: --allow OP=TARGET.")


def listed(kernel: Kernel) -> list[Holder]:
    if not kernel._exists():
        return []
    journal = kernel._journal()

    def job(_: None) -> list[Holder]:
        rows = index.listed(journal.store, _TOKENS)
        return [*filter(None, (_holder(journal, journal.state(row.pid)) for row in rows))]

    return journal.read(job)


def holder_of(journal: Journal, token: str) -> Holder | None:
    """Whatever its state."""

    def job(parts: re.Match[str]) -> Holder | None:
        if not index.listed(journal.store, f"pid = ? AND {_TOKENS}", parts[1]):
            return None
        holder = _holder(journal, state := journal.state(parts[1]))
        fits = holder and hmac.compare_digest(state.spec["token"]["hash"], _hash(parts[2]))
        return holder if fits else None

    parts = re.fullmatch("libos_([0-9a-f]{12})_([0-9a-f]{64})", token)
    # The tokens in evidence are a stranger's, and let nobody in here.
    return journal.read(job, parts) if parts and not journal.store.evidence else None


def _holder(journal: Journal, state: State) -> Holder | None:
    if not (token := state.spec.get("token")) or state.root != state.pid:  # a fork is not it
        return None
    context, expires = state.spec["context"], state.started + token["lasts"]
    how = "expired" if expires <= journal.now else "paused" if state.paused else "live"
    who = state.pid, context["user"], token["roles"], context.get("tenant"), token["all_tenants"]
    return Holder(*who, expires, "revoked" if state.ended else how, token.get("separate", False))


def _hash(secret: str) -> str:
    return sha256(secret.encode()).hexdigest()
