"""A submitted action, the decision on it, and the signed permit that an executor checks."""

import json
import os
from base64 import urlsafe_b64encode
from functools import lru_cache
from hashlib import sha256
from typing import Any, Literal

import rfc8785
from nacl.signing import SigningKey
from pydantic import BaseModel, Field

from libos import limits
from libos.audit.keys import NO_RECORD, Key
from libos.capabilities.action import OPS, Action
from libos.errors import BadInput, Denied
from libos.kernel import lending
from libos.kernel.lending import Loan
from libos.kernel.process import Process
from libos.kernel.protocol import Body, Refused

TYPE = "libos-permit+jwt"
WAITING = ("deferred", "unknown", "paused", "approved")
Verdict = Literal["permit", "defer", "deny", "spent"]
_VERDICTS: dict[str, Verdict] = {"permitted": "permit"}
_VERDICTS |= dict.fromkeys(WAITING, "defer")
_VERDICTS |= dict.fromkeys(("denied", "rejected", "cancelled"), "deny")
_UNJUDGED = {"exec": "argv", "fs.write": "destination"}  # which libos's own calls do judge
# What libos notes of its own calls, and which would excuse an action from a rule or a count.
_OURS: dict[str, list[tuple[str, Any]]] = {
    "exec": [("incidental", True)],
    "fs.write": [("inert", True), ("do", "commit"), ("do", "merge")],
}


class Submission(Body):
    op: Literal[tuple(op for op in OPS if op != "model")]  # type: ignore[valid-type]
    target: str = Field(max_length=65_536)
    args: dict[str, Any] = Field(default_factory=dict)
    key: str = Field(
        default_factory=lambda: os.urandom(16).hex(),
        min_length=1,
        max_length=200,
        description="Names this action. Submit the same again to learn what became of it.",
    )
    wait: float = Field(
        0, ge=0, le=limits.API_WAIT_SECONDS, description="Seconds to wait if it defers."
    )


class Decision(BaseModel):
    id: str | None
    key: str | None
    verdict: Verdict
    status: str
    rules: list[str]
    reason: str
    request: str | None = Field(description="What an approver has to answer.")
    permit: str | None = Field(description="A JWT. Only the submitter gets it.")
    result: Any


def submit(proc: Process, asked: Submission, refusal: Denied | None = None) -> Loan:
    """What is judged is read back from the digest's own text, in which 1.0 is 1."""
    if (name := _UNJUDGED.get(asked.op)) in asked.args:
        why = "would not be judged as a target. Submit each command or path as a `target`"
        raise Refused(400, "BadInput", f"args.{name} {why}.")
    for name, value in _OURS.get(asked.op, ()):
        if asked.args.get(name) == value:
            raise Refused(400, "BadInput", f"Only libos gives args.{name} that value. Rename it.")
    try:
        args = json.loads(rfc8785.dumps(asked.args))
        digest(action := Action(asked.op, asked.target, args))  # 1e20 is now too large an integer
    except rfc8785.CanonicalizationError as error:
        raise Refused(400, "BadInput", f"args: {error}. Send such a number as text.") from None
    try:
        return lending.lend(proc, asked.key, action, permit=True, refusal=refusal)
    except BadInput as error:
        raise Refused(409, "Conflict", str(error)) from None


def digest(action: Action | None) -> str:
    fields: Any = action and action._asdict()
    return sha256(rfc8785.dumps(fields)).hexdigest()


def decision(loan: Loan, key: Key | None = None) -> Decision:
    """With the store's `key`, it has the permit if there is one."""
    return Decision(
        id=f"{loan.pid}-{loan.step}" if loan.step else None,
        key=loan.key,
        verdict=_VERDICTS.get(loan.status, "spent"),
        status=loan.status,
        rules=[*loan.rules],
        reason=loan.reason,
        request=loan.request,
        permit=_sign(loan, key, loan.until) if key and loan.until and is_live(loan) else None,
        result=loan.result,
    )


def is_live(loan: Loan) -> bool:
    return loan.status == "permitted"


def public_key(key: Key) -> dict[str, str]:
    """As a JWK."""
    public = bytes(_signer(key).verify_key)
    fields = {"kty": "OKP", "crv": "Ed25519", "alg": "EdDSA", "use": "sig", "x": _base64(public)}
    return fields | {"kid": sha256(public).hexdigest()[:16]}


def _sign(loan: Loan, key: Key, until: int) -> str:
    claims = {"jti": f"{loan.pid}-{loan.step}", "digest": digest(loan.action), "exp": until // 1000}
    for claim, fact in (("sub", "user"), ("tenant", "tenant")):
        claims |= {claim: str(loan.context[fact])} if fact in loan.context else {}
    text = f"{_header(key)}.{_base64(json.dumps(claims).encode())}"
    return f"{text}.{_base64(_signer(key).sign(text.encode()).signature)}"


@lru_cache(maxsize=8)
def _header(key: Key) -> str:
    return _base64(
        json.dumps({"alg": "EdDSA", "typ": TYPE, "kid": public_key(key)["kid"]}).encode()
    )


@lru_cache(maxsize=8)
def _signer(key: Key) -> SigningKey:
    """Not the key of heads, so neither kind of signature can pass for the other."""
    return SigningKey(b"".join(key.seal(NO_RECORD, b"permit", half) for half in (b"0", b"1")))


def _base64(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")
