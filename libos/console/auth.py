"""Who is asking, and from where."""

from collections.abc import Container

from starlette.requests import Request

from libos.console import tokens
from libos.console.tokens import Holder
from libos.kernel.kernel import Kernel
from libos.kernel.protocol import Refused

LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


def check_origin(request: Request, hosts: Container[str]) -> None:
    """A page of another site can reach loopback, under its own name if it rebinds that."""
    host = request.headers.get("host", "").lower()
    name, _, port = host.rpartition(":")
    if host not in hosts and not (port.isdigit() and name in hosts):
        raise Refused(421, "WrongHost", "That is not this server's name. See --allow-host.")
    if request.headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
        raise Refused(403, "WrongOrigin", "Pages of other sites can't use this server.")


def credential(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def authenticate(kernel: Kernel, token: str, roles: tuple[str, ...]) -> Holder:
    """It blocks."""
    holder = tokens.holder_of(kernel._journal(), token)
    if holder is None:
        advice = "Send `Authorization: Bearer TOKEN`, with one from `agentctl token create`."
        raise Refused(401, "Unauthenticated", advice)
    if holder.state != "live":
        raise Refused(401, "Unauthenticated", f"This token is {holder.state}.")
    if {*roles}.isdisjoint(holder.roles):
        raise Refused(403, "Forbidden", f"This needs a token with the role {' or '.join(roles)}.")
    return holder
