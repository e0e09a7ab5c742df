"""The console: one static page, and the pieces of HTML that it fetches for whoever has logged in.

It has its own threads and connection to the store, so that a slow page holds up no agent.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route as Endpoint

from libos import limits
from libos.console import routing
from libos.console.checker import Checker
from libos.console.logins import Logins
from libos.console.markup import Html, h, join
from libos.console.pages import frame
from libos.console.visits import PAGES, Visit
from libos.errors import BadInput, Denied, LibosError
from libos.kernel.failures import summary
from libos.kernel.kernel import Kernel
from libos.kernel.protocol import Body, Refused, parse

T = TypeVar("T")
KEY = "X-Libos-Key"
STATIC = Path(__file__).with_name("static")
_FILES = {
    "/": ("index.html", "text/html"),
    "/console.js": ("console.js", "text/javascript"),
    "/console.css": ("console.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types page",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}


class Entry(Body):
    code: str = ""
    token: str = ""


class Site:
    """It closes the kernel that it is given."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.logins, self.checker = kernel, Logins(kernel), Checker(kernel)
        self._closing = threading.Event()
        self._threads = ThreadPoolExecutor(limits.CONSOLE_THREADS, "libos-console")

    def link(self, url: str) -> str:
        """A browser sends no fragment, so the code reaches no proxy's log."""
        return f"{url}/#/login?code={self.logins.code()}"

    def close(self) -> None:
        self._closing.set()
        self._threads.shutdown(cancel_futures=True)
        self.checker.stop()
        self.kernel.close()

    def endpoints(self) -> list[Endpoint]:
        handlers: list[tuple[str, str, Callable[[Request], Awaitable[Response]]]] = [
            ("POST", "/login", self._enter),
            ("POST", "/logout", self._leave),
            *((it.method, it.path, partial(self._visit, it)) for it in PAGES),
        ]
        return [Endpoint(path, partial(_file, *it)) for path, it in _FILES.items()] + [
            Endpoint(f"/console{path}", partial(self._answer, handler), methods=[method])
            for method, path, handler in handlers
        ]

    async def _aside(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    async def _answer(
        self, handler: Callable[[Request], Awaitable[Response]], request: Request
    ) -> Response:
        try:
            if KEY not in request.headers:
                raise Refused(403, "Forbidden", "Only the console's own page can ask for this.")
            return await handler(request)
        except Exception as error:
            status, text = _explain(error)
        if status == 401 or handler == self._enter:
            return _html(frame.login(text, bool(self.kernel.evidence)), status)
        return _html(h("main", frame.problem(text)), status)

    async def _enter(self, request: Request) -> Response:
        entry = parse(await routing.read_body(request), Entry)
        cookie, key = await self._aside(self.logins.enter, entry.code, entry.token)
        response = _html(Html())
        response.headers[KEY] = key
        secure = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(
            _cookie(request),
            cookie,
            limits.CONSOLE_LOGIN_SECONDS,
            path="/console",
            secure=secure,
            httponly=True,
            samesite="strict",
        )
        return response

    async def _leave(self, request: Request) -> Response:
        self.logins.leave(*_halves(request))
        response = _html(frame.login("", bool(self.kernel.evidence)))
        response.delete_cookie(_cookie(request), "/console")
        return response

    async def _visit(self, route: routing.Route, request: Request) -> Response:
        login = self.logins.find(*_halves(request))
        holder = await self._aside(self.logins.holder, login)
        refreshing = "X-Libos-Refresh" in request.headers
        visit = Visit(self.kernel, self.checker, self._closing, login, holder, refreshing)
        given = await route.arguments(request)

        def render() -> Response:
            try:
                if not visit.may(route.roles):
                    needed = " or ".join(route.roles)
                    raise Refused(403, "Forbidden", f"This needs the role {needed}.")
                status, content = 200, route.function(visit, **given)
            except Exception as error:
                status, text = _explain(error, holder.all_tenants)
                content = frame.problem(text)
            return _html(join([frame.header(visit, route.path), h("main", content)]), status)

        return await self._aside(render)


def _cookie(request: Request) -> str:
    """Consoles on two ports would otherwise replace each other's."""
    return f"libos-{request.url.port or 0}"


def _halves(request: Request) -> tuple[str, str]:
    return request.cookies.get(_cookie(request), ""), request.headers[KEY]


def _explain(error: Exception, sees_all: bool = False) -> tuple[int, str]:
    if isinstance(error, Refused):
        return error.status, str(error)
    if isinstance(error, BadInput | Denied):
        return 409, str(error)
    if sees_all and isinstance(error, LibosError):  # it may name other tenants' processes
        return 500, str(error)
    logging.getLogger("libos").error("A page failed. %s", summary(error), exc_info=error)
    return 500, "It failed. The server's log says why."


def _html(content: Html, status: int = 200) -> Response:
    return Response(content.encode(errors="backslashreplace"), status, _HEADERS, "text/html")


async def _file(name: str, kind: str, _: Request) -> Response:
    return FileResponse(STATIC / name, headers=_HEADERS, media_type=kind)
