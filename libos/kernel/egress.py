"""The proxy of a sandbox. Each request or tunnel is a `net` call, nested in the command's."""

import os
import socket
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.capabilities.hosts import detailed, is_loopback, targets
from libos.capabilities.narrowing import lineage
from libos.capabilities.urls import UrlPattern, clean_url, split_url
from libos.errors import Denied, LibosError, NetError
from libos.kernel.call import UNWINDING, Call
from libos.kernel.callers import finish
from libos.kernel.history import EXTERNAL
from libos.kernel.outlet import Outlet
from libos.kernel.primitives.net import NetCall, guards_private
from libos.kernel.run import Run
from libos.network.client import Exchange, Pool
from libos.network.environment import BUNDLE, PROXY_PORT, host_roots, variables
from libos.network.messages import Request
from libos.network.proxy import Client
from libos.network.routes import Route
from libos.network.tunnels import read_hello, splice, starts_tls
from libos.network.wire import Malformed
from libos.policy.policy import Policy

if TYPE_CHECKING:
    from libos.kernel.process import Process
    from libos.network.certificates import Issuer

_detailed_rules: weakref.WeakKeyDictionary[Policy, list[UrlPattern]] = weakref.WeakKeyDictionary()


class Relay(NetCall):
    """A request whose response the command sees as it arrives."""

    def __init__(self, run: Run, request: Request, client: Client, pool: Pool) -> None:
        super().__init__(run, request)
        self._client, self._pool = client, pool

    def perform(self) -> dict[str, Any]:
        self.exchange = exchange = Exchange(self.request, self.run.secrets, self.switch, False)
        with exchange.open(self.route(), self._pool, float("inf")) as body:
            return self._client.relay(exchange.status, exchange.headers, body)


class Tunnel(NetCall):
    """TLS to one origin. It has an outcome however it ends: only a crash leaves it unknown."""

    def __init__(self, run: Run, request: Request, client: Client, accept: bool) -> None:
        super().__init__(run, request)
        self._client, self._accept = client, accept
        self.spliced = False

    def perform(self) -> dict[str, int]:
        route, sock = self.route(), self._client.wire.sock
        with route.tunnel(self.switch) as server, self.switch.holding(server):
            if self._accept:
                self._client.start(200, [])
            if not starts_tls(sock):
                return {"sent": 0, "received": 0}
            hello, name = read_hello(sock)
            if name not in (None, route.host):  # a shared front end would route by that name
                raise Denied(f"The TLS handshake asks for another host, {name!r}.")
            self.spliced = True
            return splice(sock, server, hello)


class Forward(NetCall):
    """A connection to a port that the operator passed in, which is all the authority it needs."""

    judged = False

    def __init__(self, run: Run, port: int, client: Client) -> None:
        super().__init__(run, Request(f"tcp://127.0.0.1:{port}", "CONNECT", {}))
        self._route, self._sock = Route("tcp", "127.0.0.1", port, private=True), client.wire.sock

    def perform(self) -> dict[str, int]:
        with self._route.tunnel(self.switch) as server, self.switch.holding(server):
            return splice(self._sock, server, b"")


class Egress(Outlet):
    def __init__(self, process: "Process", outer: Call, forward: Iterable[int] = ()) -> None:
        super().__init__(outer)
        self._run, self._pool = process.run, Pool()
        self.denials: list[str] = []

        granted, inspected = self._patterns()
        local = [each for each in (*granted, *self._run.secrets.hosts) if is_loopback(each.host)]
        # A client that ignores proxy variables still finds a local server that a grant names.
        serve: dict[int, Callable[[Client], None]] = {
            int(each.port): partial(self._serve_as, f"{each.host}:{each.port}")
            for each in local
            if each.host in ("127.0.0.1", "localhost") and each.port.isdigit()
            if 1024 <= int(each.port) < 65536
        }
        for port in forward:
            serve[port] = partial(self._forward, port)
        serve[PROXY_PORT] = self._serve
        self.listeners: dict[int, Callable[[socket.socket], None]] = {
            port: partial(self._accept, each) for port, each in serve.items()
        }
        self.files: dict[str, bytes] = {}
        if any(each.scheme in ("https", "*") for each in inspected):
            self.files[BUNDLE] = host_roots() + self._issuer.pem
        elif "SSL_CERT_FILE" in os.environ:
            self.files[BUNDLE] = host_roots()
        self.env = variables(not local and guards_private(self._run.policy), bool(self.files))

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._pool.close()

    def _may_finish(self, call: Call) -> bool:
        exchange = call.exchange if isinstance(call, NetCall) else None
        return bool(call.effect == EXTERNAL and exchange and not exchange.status)

    @cached_property
    def _issuer(self) -> "Issuer":
        from libos.network.certificates import Issuer

        return Issuer()

    def _patterns(self) -> tuple[list[UrlPattern], list[UrlPattern]]:
        """The origins that grants reach, and those whose requests have to be seen one by one."""
        run, policy = self._run, self._run.policy
        grants = run.journal.read(lambda _: [*run.journal.state(run.pid).grants.values()])
        if policy not in _detailed_rules:
            _detailed_rules[policy] = [
                each for it in policy.clauses() for each in detailed(it.selector, bool(it.terms))
            ]
        inspected = [*run.secrets.hosts, *_detailed_rules[policy]]
        for grant in lineage([*grants, *(run.ceiling or ())]):
            inspected += detailed(grant.selector)
        return [each for grant in grants for each in targets(grant.selector)], inspected

    def _make(self, call: NetCall, client: Client) -> Any:
        try:
            return finish(self._nested(call, client))
        except Denied as error:
            denial = f"{call.request.method} {call.target.partition('?')[0][:200]}: {error}"
            if denial not in self.denials and len(self.denials) < limits.EXEC_LISTED_DENIALS:
                self.denials.append(denial)
            raise Denied(denial) from None

    def _serve(self, client: Client) -> None:
        try:
            while True:
                with client.request() as request:
                    if request.method == "CONNECT":
                        return self._connect(client, request, accept=True)
                    self._relay(client, request)
                if not client.wire.next_cycle():
                    return
        except UNWINDING:
            raise
        except Malformed as error:
            client.refuse(400, str(error))
        except LibosError as error:
            client.refuse(403 if isinstance(error, Denied) else 502, str(error))

    def _relay(self, client: Client, request: Request) -> None:
        """On a retry the record may answer. If it has less than a whole response, ask again."""
        while True:
            call = Relay(self._run, request, client, self._pool)
            try:
                record = self._make(call, client)
            except NetError:
                if call.started or not request.reads:
                    raise
                continue
            if call.exchange and call.exchange.status:
                return None if "broken" in record else client.finish()
            if not record.keys() & {"broken", "size"}:
                return client.answer(record["status"], record["headers"], record["body"])
            if not request.reads:
                raise NetError("This request was made before, and its response was not kept.")

    def _serve_as(self, authority: str, client: Client) -> None:
        with suppress(Denied, NetError):
            self._connect(client, Request(f"https://{authority}/", "CONNECT", {}), accept=False)

    def _connect(self, client: Client, request: Request, accept: bool) -> None:
        """Tunnel if the origin is all that matters. Anything but TLS is read as plain HTTP."""
        secure, sock, (_, host, port, _) = request.url, client.wire.sock, split_url(request.url)
        plain = clean_url(f"http://{host}:{port}/") or ""
        granted, inspected = self._patterns()
        if not accept:
            tunnels = starts_tls(sock)
        else:  # some clients ask for a tunnel even for an http URL
            reach = [any(each.matches_origin(url) for each in granted) for url in (secure, plain)]
            tunnels = reach[0] or not reach[1]
        sees = any(each.matches_origin(secure) for each in inspected)
        if tunnels and not sees:
            if self._tunnel(client, request, accept):
                return
        elif accept:
            client.start(200, [])
        if starts_tls(sock):
            client.enter(secure, self._issuer.context(host))
        else:
            client.enter(plain, None)
        self._serve(client)

    def _tunnel(self, client: Client, request: Request, accept: bool) -> bool:
        while True:  # a record can't stand in for a connection
            call = Tunnel(self._run, request, client, accept)
            try:
                self._make(call, client)
            except NetError:
                if call.started:
                    raise
            if call.started:
                return call.spliced

    def _forward(self, port: int, client: Client) -> None:
        while True:
            call = Forward(self._run, port, client)
            with suppress(NetError):
                self._make(call, client)
            if call.started:
                return
