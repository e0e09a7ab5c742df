"""The routes of agents and executors."""

import asyncio
import hmac
import re
import time
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from libos import limits
from libos.console import auth, sessions, tokens
from libos.console.routing import Asked, route
from libos.kernel import index, lending, permits
from libos.kernel.lending import Loan
from libos.kernel.permits import Decision
from libos.kernel.protocol import Body, Refused, missing

_SESSION = "^[A-Za-z0-9][A-Za-z0-9_.:@-]{0,99}$"


class Submission(permits.Submission):
    session: str = Field("default", pattern=_SESSION, description="One for each conversation.")


class Redemption(Body):
    permit: str = Field(max_length=4096)
    digest: str = Field(pattern="^[0-9a-f]{64}$", description="Of what the executor will perform.")
    seconds: float = Field(
        limits.REPORT_SECONDS, ge=1, le=limits.API_REPORT_SECONDS, description="To report in."
    )


class Outcome(Body):
    """A `result`, or an `error` if it surely failed. If in doubt, report nothing."""

    result: Any = None
    error: str | None = Field(None, max_length=65_536)

    @model_validator(mode="after")
    def _one(self) -> Self:
        if self.result is not None and self.error is not None:
            raise ValueError("give a result or an error, not both")
        return self


class Keys(BaseModel):
    keys: list[dict[str, str]]


class Closed(BaseModel):
    pid: str


@route("POST", "/v1/actions", "agent")
async def submit(asked: Asked, body: Submission) -> Decision:
    """Have an action judged. Only the verdict `permit` comes with a permit."""
    until, mark = time.monotonic() + body.wait, 0
    loan = await asyncio.to_thread(_submit, asked, body)
    while loan.status in permits.WAITING and (
        news := await asked.news.after(loan.pid, mark, until)
    ):
        if await asked.request.is_disconnected():  # a permit that nobody gets wastes its approval
            break
        loan, mark = await asyncio.to_thread(_rejoin, asked, body, loan), news
    return permits.decision(loan, asked.kernel._journal().log.key)


def _submit(asked: Asked, body: Submission) -> Loan:
    return sessions.submit(asked.kernel, asked.holder, body.session, body)


def _rejoin(asked: Asked, body: Submission, loan: Loan) -> Loan:
    """A submission leaves records, which are news, so it is made only if it could get further."""
    auth.authenticate(asked.kernel, auth.credential(asked.request), ("agent",))
    if loan.step:
        loan = lending.look(asked.kernel, loan.pid, loan.step)
    paused = asked.kernel._read(loan.pid, lambda _, state: state.paused)
    return _submit(asked, body) if loan.status in ("approved", "paused") and not paused else loan


@route("GET", "/v1/actions/{id}", "agent", "executor", "auditor", "admin")
def look(asked: Asked, id: str) -> Decision:
    """What has become of an action. An agent sees only its own, and nobody gets a permit."""
    loan, holder = _find(asked, id), asked.holder
    if holder.roles == ["agent"] and asked.kernel._read(loan.pid, lambda _, s: s.top) != holder.id:
        raise missing()
    return permits.decision(loan)


@route("POST", "/v1/actions/{id}/redeem", "executor")
def redeem(asked: Asked, id: str, body: Redemption) -> Decision:
    """Use a permit. Perform the action only after a 200, which one request at most gets."""
    loan = _find(asked, id)
    if permits.is_live(loan):
        permit = permits.decision(loan, asked.kernel._journal().log.key).permit or ""
        if not hmac.compare_digest(permit.encode(), body.permit.encode()):
            raise Refused(403, "WrongPermit", "That is not this action's permit.")
        if body.digest != permits.digest(loan.action):
            raise Refused(403, "WrongDigest", "The permit is for another action than that.")
        loan = lending.redeem(asked.kernel, loan.pid, loan.step, body.seconds, asked.holder.name)
    if not loan.go:
        raise lending.Spent(f"It has no permit to redeem: its status is {loan.status}.")
    return permits.decision(loan)


@route("POST", "/v1/actions/{id}/outcome", "executor")
def report(asked: Asked, id: str, body: Outcome) -> Decision:
    """Say what came of an action that you redeemed, once."""
    loan = _find(asked, id)
    if loan.executor != asked.holder.name:
        raise lending.Spent("Only the executor that has redeemed its permit can report on it.")
    done = lending.report(asked.kernel, loan.pid, loan.step, body.result, body.error)
    return permits.decision(done)


@route("DELETE", "/v1/sessions/{name}", "agent")
def close(asked: Asked, name: str) -> Closed:
    """End a session for good. Its permits and requests for approval go with it."""
    return Closed(pid=sessions.close(asked.kernel, asked.holder, name))


@route("GET", "/v1/keys", *tokens.ROLES)
def keys(asked: Asked) -> Keys:
    """The key that signs permits, as a JWK set."""
    return Keys(keys=[permits.public_key(asked.kernel._journal().log.key)])


def _find(asked: Asked, id: str) -> Loan:
    journal, parts = asked.kernel._journal(), re.fullmatch("([0-9a-f]{12})-([0-9]{1,12})", id)
    if parts and journal.read(lambda _: index.listed(journal.store, "pid = ?", parts[1])):
        try:
            loan = lending.look(asked.kernel, parts[1], int(parts[2]))
        except lending.NoLoan:
            raise missing() from None
        if loan.pid == parts[1] and asked.holder.sees(loan.context):
            return loan
    raise missing()
