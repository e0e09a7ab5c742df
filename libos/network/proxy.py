"""The proxy's side of one connection from a sandbox. It reads and answers, and decides nothing."""

import re
import socket
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from http import HTTPStatus
from typing import Any

from libos import limits
from libos.capabilities.urls import clean_url, origin_of
from libos.network.messages import Headers, Pairs, Request, Upload
from libos.network.wire import Malformed, Wire, decode, encode, is_readable

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Client:
    """`origin` is set once the connection leads to one server, whose requests give only a path."""

    def __init__(self, sock: socket.socket, bare: socket.socket) -> None:
        """`bare` is the same connection, beneath any TLS."""
        self.wire, self._bare = Wire(sock, server=True), bare
        self.origin = ""
        self._method = b""

    def enter(self, url: str, tls: ssl.SSLContext | None) -> None:
        sock = self.wire.sock
        self.origin = origin_of(url)
        self.wire = Wire(tls.wrap_socket(sock, server_side=True) if tls else sock, server=True)

    def has_left(self) -> bool:
        try:
            return is_readable(self._bare) and not self._bare.recv(1, socket.MSG_PEEK)
        except OSError:
            return True

    @contextmanager
    def request(self) -> Iterator[Request]:
        """The next one, whole, since its body is judged too. A CONNECT has an https URL."""
        import h11

        wire, self._method = self.wire, b""
        if not isinstance(head := wire.receive(), h11.Request):
            raise ConnectionError("the client has finished")
        self._method, target = head.method, head.target.decode()
        if wire.http.they_are_waiting_for_100_continue:
            wire.send(h11.InformationalResponse(status_code=100, headers=[]))
        with ExitStack() as stack:
            body = self._body(stack)
            if head.method == b"CONNECT":
                url = re.fullmatch(r"[^/@?#\\]+:\d+", target) and clean_url(f"https://{target}/")
                if not url or self.origin or wire.http.trailing_data[0]:
                    raise Malformed("send CONNECT HOST:PORT once, and wait for the answer")
                request = Request(url, "CONNECT", {})
            else:
                url = self.origin + target if target.startswith("/") else target
                headers = Headers.of(decode(head.headers))
                try:
                    request = Request.of(url, head.method.decode(), headers, body)
                except ValueError as error:
                    raise Malformed(str(error)) from None
            yield request

    def _body(self, stack: ExitStack) -> bytes | Upload:
        file = stack.enter_context(tempfile.SpooledTemporaryFile(limits.PROXY_RECORDED_BYTES))  # noqa: SIM115
        digest = sha256()
        for chunk in self.wire.body():
            digest.update(chunk)
            file.write(chunk)
            if file.tell() > limits.PROXY_UPLOAD_BYTES:
                raise Malformed(
                    f"a request's body can be {limits.PROXY_UPLOAD_BYTES:,} bytes at most"
                )
        if file.tell() > limits.PROXY_RECORDED_BYTES:
            return Upload(file, file.tell(), digest.hexdigest())
        file.seek(0)
        return file.read()

    def start(self, status: int, headers: Pairs) -> None:
        import h11

        reason = _PHRASES.get(status, "")
        self.wire.send(h11.Response(status_code=status, headers=encode(headers), reason=reason))

    def write(self, data: bytes) -> None:
        import h11

        if data and self._method != b"HEAD":
            self.wire.send(h11.Data(data))

    def finish(self) -> None:
        import h11

        self.wire.send(h11.EndOfMessage())

    def relay(self, status: int, headers: Pairs, body: Iterator[bytes]) -> dict[str, Any]:
        """Pass a response on as it arrives, and give its record. If it breaks off, so does this."""
        kept, size, digest, whole = bytearray(), 0, sha256(), False
        with suppress(Exception):  # the status is known, so there is an outcome whatever happens
            self.start(status, headers)
            for chunk in body:
                size += len(chunk)
                digest.update(chunk)
                kept += chunk[: limits.PROXY_RECORDED_BYTES - len(kept)]
                self.write(chunk)
            whole = True
        record = {"status": status, "headers": [*map(list, headers)], "body": bytes(kept)}
        if size > len(kept):
            record |= {"size": size, "sha256": digest.hexdigest()}
        return record if whole else record | {"broken": True}

    def answer(self, status: int, headers: Pairs, body: bytes) -> None:
        self.start(status, headers)
        self.write(body)
        self.finish()

    def refuse(self, status: int, reason: str) -> None:
        """Unless a response has begun, which can then only be broken off."""
        import h11

        if self.wire.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = f"libos: {reason}\n".encode(errors="replace")
            headers = [("Content-Type", "text/plain; charset=utf-8"), ("Connection", "close")]
            self.answer(status, [*headers, ("Content-Length", str(len(body)))], body)
