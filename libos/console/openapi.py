"""The OpenAPI spec, made from the table of routes."""

import re
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel, TypeAdapter
from starlette.responses import PlainTextResponse

from libos.console.routing import ROUTES, Asked, Route, route
from libos.console.tokens import ROLES
from libos.kernel import portal_calls

Json = dict[str, Any]
_ERRORS = {
    "400": "The request is malformed.",
    "401": "The token is missing, wrong, paused, expired or revoked.",
    "403": "The token's roles, the permit, the digest or the Origin don't allow it.",
    "404": "It doesn't exist, or is not this token's to see.",
    "409": "It is not in a state for this.",
    "default": "Too large (413), too slow (408), another Host (421), or the server's fault (5xx).",
}


class Error(BaseModel):
    kind: str
    error: str


@route("GET", "/v1/openapi.json", *ROLES)
def openapi(asked: Asked) -> Json:
    """This spec. The `Call.*` schemas are for a command's socket: POST /v1/calls/NAME."""
    return spec()


@cache
def spec() -> Json:
    schemas: Json = {}

    def content(hint: Any) -> Json:
        if hint is PlainTextResponse:
            return {"content": {"text/plain": {"schema": {"type": "string"}}}}
        schema = TypeAdapter(hint).json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs", {}))
        if isinstance(hint, type):
            schemas[hint.__name__] = schema
            schema = {"$ref": f"#/components/schemas/{hint.__name__}"}
        return {"content": {"application/json": {"schema": schema}}}

    paths: dict[str, Json] = {}
    for each in ROUTES:
        paths.setdefault(each.path, {})[each.method.lower()] = _operation(each, content)
    for name in portal_calls.CALLS:
        content(portal_calls.arguments(name))
    bearer = {"type": "http", "scheme": "bearer"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "libos", "version": version("libos")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": bearer}},
    }


def _operation(route: Route, content: Callable[[Any], Json]) -> Json:
    hints, error = route.hints, content(Error)
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    if "query" in hints:
        fields = hints["query"].model_json_schema()["properties"]
        parameters += [{"name": name, "in": "query", "schema": it} for name, it in fields.items()]
    responses = {status: {"description": why, **error} for status, why in _ERRORS.items()}
    return {
        "operationId": route.function.__name__,
        "description": f"{route.function.__doc__} Roles: {', '.join(route.roles)}.",
        "parameters": parameters,
        "responses": {"200": {"description": "Done.", **content(hints["return"])}, **responses},
    } | ({"requestBody": {"required": True, **content(hints["body"])}} if "body" in hints else {})
