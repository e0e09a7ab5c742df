"""The table of routes. To add one, put `@route` on a function in a module that `app` imports.

The function gets an `Asked`, then by name the path's parameters and a `body` or a `query`, whose
annotations are what is checked and what the spec says. It runs on a thread unless it is async.
"""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import Request

from libos.console import auth
from libos.console.news import News
from libos.console.tokens import Holder
from libos.documents import describe
from libos.kernel.kernel import Kernel
from libos.kernel.protocol import Refused, check_size, parse

API_BODY_SECONDS = 30
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Asked:
    kernel: Kernel
    news: News
    holder: Holder
    request: Request


@dataclass
class Route:
    method: str
    path: str
    roles: tuple[str, ...]
    function: Callable[..., Any]
    hints: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.hints = inspect.get_annotations(self.function)

    async def arguments(self, request: Request) -> dict[str, Any]:
        given = {**request.path_params}
        if "query" in self.hints:
            given["query"] = _query(request, self.hints["query"])
        if "body" in self.hints:
            given["body"] = parse(await read_body(request), self.hints["body"])
        return given

    async def answer(self, request: Request) -> Any:
        kernel, news = request.app.state.kernel, request.app.state.news
        token = auth.credential(request)
        holder = await asyncio.to_thread(auth.authenticate, kernel, token, self.roles)
        asked, given = Asked(kernel, news, holder, request), await self.arguments(request)
        if inspect.iscoroutinefunction(self.function):
            return await self.function(asked, **given)
        return await asyncio.to_thread(self.function, asked, **given)


class Table(list[Route]):
    def add(self, method: str, path: str, *roles: str) -> Callable[[F], F]:
        """A decorator. A token needs one of the `roles`."""

        def register(function: F) -> F:
            self.append(Route(method, path, roles, function))
            return function

        return register


ROUTES = Table()
route = ROUTES.add


def _query(request: Request, model: Any) -> Any:
    try:
        return model.model_validate({**request.query_params}, strict=False)
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(400, "BadInput", f"{describe(first['loc'], first['msg'])[:300]}.") from None


async def read_body(request: Request) -> bytes:
    raw = bytearray()
    check_size(int(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(API_BODY_SECONDS):
            async for chunk in request.stream():
                raw += chunk
                check_size(len(raw))
    except TimeoutError:
        raise Refused(408, "Timeout", f"Send the body within {API_BODY_SECONDS} s.") from None
    return bytes(raw)
