"""`net`: one HTTP request. `fetch` makes one for each hop of a redirect."""

import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.audit.records import Leaf
from libos.capabilities.action import Action
from libos.capabilities.urls import clean_url, origin_of
from libos.errors import InvalidCall, NetError
from libos.kernel.call import Call
from libos.kernel.history import EXTERNAL, READ
from libos.kernel.run import Run
from libos.kernel.state import State
from libos.network.client import Exchange, Pool
from libos.network.messages import Headers, Request, Response
from libos.network.routes import Route
from libos.network.wire import Switch
from libos.policy.baseline import PRIVATE_NET
from libos.policy.policy import Policy

if TYPE_CHECKING:
    from libos.kernel.process import Process


_pools: weakref.WeakKeyDictionary[Run, Pool] = weakref.WeakKeyDictionary()


def guards_private(policy: Policy) -> bool:
    return policy.rule(PRIVATE_NET) is not None


class NetCall(Call):
    """What is sent is `request`. The arguments are made from it, with credentials as digests."""

    op = "net"
    leaves = True
    exchange: Exchange | None = None
    _named = False

    def __init__(self, run: Run, request: Request) -> None:
        super().__init__(run, request.url, request.args())
        self.request, self.switch = request, Switch()
        self.effect = READ if request.reads else EXTERNAL

    def actions(self, state: State) -> list[Action]:
        run, action = self.run, Action(self.op, self.target, self.args)
        paid = state.steps[self.number - 1].uses if self.number else None
        self._named = run.authority(state, run.journal.account(state), paid).names(action)
        return [action]

    def pack(self, state: State, leaf: Leaf, notes: dict[str, Any]) -> bytes:
        if self._named:
            notes["named"] = True
        return self.frozen

    def route(self) -> Route:
        return Route.to(self.target, self._named or not guards_private(self.run.policy))

    def abort(self) -> None:
        self.switch.cut()

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, OSError | ValueError | NetError):
            return super().fail(error)
        exchange, server = self.exchange, origin_of(self.target)
        why = (isinstance(error, OSError) and error.strerror) or str(error)
        if exchange and exchange.status:
            message = f"{server} answered {exchange.status}, but {why}."
        elif exchange and exchange.sent:
            message = f"{server} gave no answer: {why}."
        else:
            message = f"Can't reach {server}: {why.removesuffix('.')}."
        self.cause = failure = NetError(self.run.secrets.scrub(message.encode()).decode())
        lost = not isinstance(error, NetError) and exchange and exchange.sent
        if not (lost and self.effect == EXTERNAL):
            self.end_with(failure)

    def present(self, value: Any, notes: Any) -> Any:
        if not (isinstance(value, dict) and value.keys() >= {"status", "headers", "body"}):
            # A person found that the request had arrived, and may have said what came back.
            return {
                "status": 200,
                "headers": [],
                "body": b"" if value is None else f"{value}".encode(),
            }
        return value


class Fetch(NetCall):
    def perform(self) -> dict[str, Any]:
        pool = _pools.get(self.run) or _pools.setdefault(self.run, Pool())
        self.exchange = exchange = Exchange(self.request, self.run.secrets, self.switch, plain=True)
        with exchange.open(self.route(), pool, limits.FETCH_SECONDS) as chunks:
            body = _gather(chunks)
        return {"status": exchange.status, "headers": [*map(list, exchange.headers)], "body": body}


def _gather(chunks: Iterator[bytes]) -> bytes:
    body = bytearray()
    for chunk in chunks:
        body += chunk
        if len(body) > limits.FETCH_BYTES:
            raise NetError(
                f"its body is over {limits.FETCH_BYTES:,} bytes. Download it with a command"
            )
    return bytes(body)


class Unsendable(Call):
    """A request that makes no sense is refused on the record, like any other."""

    op = "net"

    def __init__(self, run: Run, url: Any, problem: ValueError) -> None:
        super().__init__(run, (isinstance(url, str) and clean_url(url)) or url, {})
        self._problem = str(problem)

    def actions(self, state: State) -> list[Action]:
        raise InvalidCall(self._problem)


async def fetch(
    process: "Process",
    url: str,
    method: str = "GET",
    headers: Mapping[str, str] | None = None,
    body: str | bytes | None = None,
) -> Response:
    try:
        request = Request.of(url, method, headers or {}, b"" if body is None else body)
    except ValueError as problem:
        await process._make(Unsendable(process.run, url, problem))
        raise
    key, server = process._key, origin_of(request.url)
    for hop in range(1, limits.FETCH_REDIRECTS + 2):
        value = await process._make(Fetch(process.run, request))
        response = Response(
            request.url, value["status"], Headers.of(value["headers"]), value["body"]
        )
        try:
            following = request.redirected(response)
        except ValueError:
            raise NetError(
                f"{origin_of(request.url)} redirects to what is not a web URL."
            ) from None
        if following is None:
            return response
        request = following
        if key is not None:
            process = process.keyed(f"{key} (redirect {hop})")
    raise NetError(f"{server} redirects more than {limits.FETCH_REDIRECTS} times.")
