"""The ASGI application: the routes behind the checks that all share, and their errors as JSON."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route as Path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from libos.console import auth, decisions, openapi, oversight, scraping  # noqa: F401 (for routes)
from libos.console.news import News
from libos.console.routing import ROUTES, Route
from libos.console.site import Site
from libos.errors import BadInput, Denied
from libos.kernel.failures import summary
from libos.kernel.kernel import Kernel
from libos.kernel.protocol import Refused, dump, missing

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def create(kernel: Kernel | None, hosts: Iterable[str] = (), site: Site | None = None) -> Starlette:
    """`hosts` are the names that it answers to, besides loopback's. The API needs a `kernel`."""
    by_path: dict[str, dict[str, Route]] = {}
    for route in ROUTES if kernel else ():
        by_path.setdefault(route.path, {})[route.method] = route
    names = {*auth.LOOPBACK, *(host.lower() for host in hosts)}
    api = [Path(path, partial(_answer, it), methods=[*it]) for path, it in by_path.items()]
    app = Starlette(
        routes=api + (site.endpoints() if site else []),
        middleware=[Middleware(_guard, names)],
        exception_handlers={HTTPException: lambda _, error: _refusal(error)},
    )
    app.router.redirect_slashes = False
    app.state.kernel, app.state.news = kernel, kernel and News(kernel._journal())
    return app


def _guard(app: ASGIApp, hosts: set[str]) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        try:
            auth.check_origin(Request(scope), hosts)
        except Refused as error:
            return await _refusal(error)(scope, receive, marked)
        await app(scope, receive, marked)

    return guarded


async def _answer(routes: dict[str, Route], request: Request) -> Response:
    try:
        answer = await (routes.get(request.method) or routes["GET"]).answer(request)
        return answer if isinstance(answer, Response) else _json(answer)
    except Exception as error:
        return _refusal(error)


def _refusal(error: Exception) -> Response:
    headers = {}
    match error:
        case Refused():
            refused = error
        case HTTPException(status_code=405):
            headers = {**(error.headers or {})}
            refused = Refused(405, "BadInput", f"This path takes {headers['Allow']}.")
        case HTTPException() | ClientDisconnect():
            refused = missing()
        case BadInput() | Denied():
            refused = Refused(409, "Conflict", str(error))
        case _:  # it may name files or other tenants' processes
            logging.getLogger("libos").error("A request failed. %s", summary(error), exc_info=error)
            refused = Refused(500, "ServerError", "It failed. The server's log says why.")
    headers |= {"WWW-Authenticate": "Bearer"} if refused.status == 401 else {}
    return _json(refused.body, refused.status, headers)


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dump(value) + b"\n", status, headers, "application/json")
