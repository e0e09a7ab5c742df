"""The routes of approvers, auditors and admins."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from libos.console.routing import Asked, route
from libos.console.tokens import Holder
from libos.kernel import index
from libos.kernel.approvals import Request, describe
from libos.kernel.inspector import asking
from libos.kernel.kernel import Kernel
from libos.kernel.listing import open_requests
from libos.kernel.protocol import Body, Refused, missing
from libos.kernel.reports import StepReport, Summary

API_PAGE = 200


class Answer(Body):
    answer: Literal["approve", "reject", "reply", "done", "failed", "retry"]
    note: str = Field("", max_length=4096)
    value: Any = Field(None, description="The text of a `reply`, or the result of `done`.")


class Answered(BaseModel):
    open: bool = Field(description="Whether it still waits, for more approvers.")


class Order(Body):
    order: Literal["pause", "unpause", "kill"]


class AfterProcess(Body):
    after: str = Field("", description="The last pid of the page before.")


class AfterStep(Body):
    after: int = Field(0, ge=0, description="The last step of the page before.")


def _sees(asked: Asked, pid: str) -> bool:
    """Of a process that is known to exist."""
    return asked.holder.all_tenants or is_seen(asked.kernel, asked.holder, pid)


def is_seen(kernel: Kernel, holder: Holder, pid: str) -> bool:
    """Only by a whole pid: a start of one, or a name, could tell of another tenant's."""
    journal = kernel._journal()

    def job(_: None) -> bool:
        sql = "pid = (SELECT root FROM processes WHERE pid = ?)"  # a family has one context
        for row in index.listed(journal.store, sql, pid):
            spec = journal.log.read_or(row.first, None)[1]  # an erased one has lost its tenant
            return holder.sees(spec["context"]) if spec else holder.all_tenants
        return False

    return journal.read(job)


def visible(asked: Asked, pid: str) -> str:
    if not is_seen(asked.kernel, asked.holder, pid):
        raise missing()
    return pid


@route("GET", "/v1/requests", "approver", "auditor", "admin")
def requests(asked: Asked) -> list[Request]:
    """What waits for a person, oldest first: approvals, questions and unknown outcomes."""
    journal = asked.kernel._journal()

    def job(pid: str) -> list[Request]:  # one for each process, so that no permit waits for all
        return [describe(*each) for each in open_requests(pid, journal)]

    pids = (pid for pid in journal.read(asking, journal) if _sees(asked, pid))
    return sorted((it for pid in pids for it in journal.read(job, pid)), key=lambda it: it.time)


@route("POST", "/v1/requests/{id}", "approver", "admin")
def answer(asked: Asked, id: str, body: Answer) -> Answered:
    """Answer a request, in the name of the token."""
    kernel, by = asked.kernel, asked.holder.name
    visible(asked, kernel.asker(id) or "")
    if body.answer == "approve":
        kernel.approve(id, by=by, note=body.note)
    elif body.answer == "reject":
        kernel.reject(id, by=by, note=body.note)
    elif body.answer != "reply":
        kernel.resolve(id, body.answer, body.value, by=by, note=body.note)
    elif isinstance(body.value, str):
        kernel.answer(id, body.value, by=by)
    else:
        raise Refused(409, "Conflict", "A reply needs text as its `value`.")
    return Answered(open=bool(kernel.asker(id)))


@route("GET", "/v1/processes", "auditor", "admin")
def processes(asked: Asked, query: AfterProcess) -> list[Summary]:
    """A page of processes, oldest first. An empty one is the last."""
    found, after = list[Summary](), query.after and visible(asked, query.after)
    while len(found) < API_PAGE and (page := asked.kernel.after(after, API_PAGE)):
        found += (each for each in page if _sees(asked, each.pid))
        after = page[-1].pid
    return found[:API_PAGE]


@route("GET", "/v1/processes/{pid}/steps", "auditor", "admin")
def steps(asked: Asked, pid: str, query: AfterStep) -> list[StepReport]:
    """A page of a process's log."""
    return asked.kernel.log(visible(asked, pid), range(query.after + 1, query.after + 1 + API_PAGE))


@route("POST", "/v1/processes/{pid}", "admin")
def order(asked: Asked, pid: str, body: Order) -> Summary:
    """Pause, unpause or kill a process and all below it. To kill a token's is to revoke it."""
    getattr(asked.kernel, body.order)(visible(asked, pid), by=asked.holder.name)
    now = asked.kernel.show(pid)
    return Summary(now.pid, now.name, now.state, now.parent, now.steps, now.started)
