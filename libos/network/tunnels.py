"""Connections whose bytes are passed on unread."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from libos import limits
from libos.network.messages import CHUNK_BYTES
from libos.network.wire import Malformed


def starts_tls(sock: socket.socket) -> bool:
    return sock.recv(1, socket.MSG_PEEK) == b"\x16"


def read_hello(sock: socket.socket) -> tuple[bytes, str | None]:
    """The start of a TLS handshake, and the server that it asks for, as OpenSSL reads it."""
    names: list[str | None] = []
    context, incoming, hello = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), b""
    context.sni_callback = lambda _, name, __: names.append(name)
    reader = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    while len(hello) < limits.HTTP_HEAD_BYTES and (data := sock.recv(limits.HTTP_HEAD_BYTES)):
        hello += data
        incoming.write(data)
        try:
            reader.do_handshake()
        except ssl.SSLWantReadError:
            continue
        except ssl.SSLError:  # as it must, having no certificate
            break
    if not names:
        raise Malformed("this is not a TLS handshake")
    return hello, names[0] and names[0].lower().rstrip(".")


def splice(client: socket.socket, server: socket.socket, first: bytes) -> dict[str, int]:
    """Copy both ways until both have ended, in whatever manner. Gives the bytes that passed."""
    client.settimeout(None)
    server.settimeout(None)
    with ThreadPoolExecutor(1, "libos-tunnel") as aside:
        received = aside.submit(_copy, server, client, b"")
        return {"sent": _copy(client, server, first), "received": received.result()}


def _copy(source: socket.socket, sink: socket.socket, data: bytes) -> int:
    count, ending = 0, socket.SHUT_WR
    try:
        while data := data or source.recv(CHUNK_BYTES):
            sink.sendall(data)
            count, data = count + len(data), b""
    except OSError:
        ending = socket.SHUT_RDWR
    with suppress(OSError):
        sink.shutdown(ending)
    return count
