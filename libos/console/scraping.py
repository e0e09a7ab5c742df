"""The route that Prometheus scrapes."""

from starlette.responses import PlainTextResponse

from libos.console.routing import Asked, route
from libos.kernel.protocol import Refused


@route("GET", "/v1/metrics", "auditor", "admin")
def metrics(asked: Asked) -> PlainTextResponse:
    """Totals over the whole store, in Prometheus's text format."""
    if not asked.holder.all_tenants:
        raise Refused(403, "Forbidden", "These count every tenant. Use a token with --all-tenants.")
    return PlainTextResponse(asked.kernel.metrics(), media_type="text/plain; version=0.0.4")
