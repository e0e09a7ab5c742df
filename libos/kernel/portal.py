"""A `command:` agent's socket. Only its sandbox has it, so it needs no token.

It has two routes, both of which act as the command's own process and inside the command's call.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from libos import limits
from libos.errors import BadInput, Denied, InvalidCall, LibosError
from libos.kernel.call import UNWINDING, Call, current
from libos.kernel.callers import finish
from libos.kernel.outlet import POLL_SECONDS, Outlet
from libos.kernel.process import Process
from libos.mounts import Mount
from libos.network.proxy import Client
from libos.network.wire import Malformed

SOCKET = Path("/run/libos-api/socket")


class _Through(Process):
    """The process, with its calls made for one client."""

    nested: Callable[[Call], Coroutine[Any, Any, Any]]

    def _make(self, call: Call) -> Coroutine[Any, Any, Any]:
        if current.get():  # a guest's, inside the client's call
            return super()._make(call)
        call.key = self._key
        return self.nested(call)


class Portal(Outlet):
    def __init__(self, process: Process, outer: Call, scratch: Path) -> None:
        super().__init__(outer)
        self._process = process.inside(outer)
        self.mount = Mount(SOCKET.parent, scratch / "portal", False)
        self.env = {"LIBOS_SOCKET": str(SOCKET)}
        self.mount.source.mkdir()
        self._listener = socket.socket(socket.AF_UNIX)
        folder = os.open(self.mount.source, os.O_RDONLY)
        try:  # the folder's own path may be too long for a socket
            self._listener.bind(f"/proc/self/fd/{folder}/{SOCKET.name}")
        finally:
            os.close(folder)
        self._listener.listen(1024)
        self._slots = threading.Semaphore(limits.PORTAL_CONNECTIONS)
        threading.Thread(target=self._listen, name="libos-portal", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        super().__exit__()

    def _listen(self) -> None:
        def handle(sock: socket.socket) -> None:
            try:
                self._accept(self._serve, sock)
            finally:
                self._slots.release()

        with self._listener, suppress(OSError):  # which is how a shutdown arrives
            while self._slots.acquire():
                threading.Thread(
                    target=handle, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _serve(self, client: Client) -> None:
        from libos.kernel.protocol import Refused, dump

        while True:
            try:
                status, value = 200, self._answer(client)
            except UNWINDING:
                raise
            except Refused as error:
                status, value = error.status, error.body
            except (LibosError, ValueError, TypeError, TimeoutError, Malformed) as error:
                status, value = _failure(error)
            body = dump(value) + b"\n"
            headers = [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
            client.answer(status, headers, body)
            if not client.wire.next_cycle():
                return

    def _answer(self, client: Client) -> Any:
        from libos.kernel import permits, portal_calls
        from libos.kernel.protocol import missing, parse

        path, key, raw = _read(client)
        if path == "/v1/actions":
            asked = parse(raw, permits.Submission)
            loan, until = permits.submit(self._process, asked), time.monotonic() + asked.wait
            with self._outer.waiting():
                while loan.status in permits.WAITING and time.monotonic() < until:
                    time.sleep(POLL_SECONDS)
                    if self._switch.is_cut or client.has_left():
                        break
                    loan = permits.submit(self._process, asked)
            return permits.decision(loan, self._outer.run.journal.log.key)
        if (name := path.removeprefix("/v1/calls/")) not in portal_calls.CALLS or name == path:
            raise missing()
        through = _Through(self._outer.run)
        through.nested, through._key = partial(self._nested, client=client), key
        args = dict(parse(raw, portal_calls.arguments(name)))
        return {"result": finish(portal_calls.make(through, name, args))}


def _read(client: Client) -> tuple[str, str | None, bytes]:
    """A request's path, key and body."""
    import h11

    from libos.kernel.protocol import Refused, check_size

    wire, raw = client.wire, bytearray()
    try:
        if not isinstance(head := wire.receive(), h11.Request) or head.method == b"HEAD":
            raise ConnectionError("the client has finished")
        if wire.http.they_are_waiting_for_100_continue:
            wire.send(h11.InformationalResponse(status_code=100, headers=[]))
        for chunk in wire.body():
            raw += chunk
            check_size(len(raw))
    except TimeoutError:
        raise ConnectionError(f"it was silent for {limits.SILENCE_SECONDS} s") from None
    if head.method != b"POST":
        raise Refused(405, "BadInput", "Every route of this socket takes POST.")
    key = dict(head.headers).get(b"idempotency-key", b"").decode("latin-1")
    return head.target.decode(), key or None, bytes(raw)


def _failure(error: Exception) -> tuple[int, dict[str, Any]]:
    body = {"kind": type(error).__name__, "error": str(error)}
    if isinstance(error, InvalidCall | BadInput | Malformed):
        return 400, body
    return (403, body | {"rules": error.rules}) if isinstance(error, Denied) else (422, body)
