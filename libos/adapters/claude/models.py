"""A relay on loopback, through which Claude Code's requests are `model` calls of a session."""

import os
import re
import secrets
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, suppress
from functools import cache, cached_property, partial
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from weakref import WeakValueDictionary

import httpx2
import orjson

from libos import limits
from libos.adapters.claude import replays
from libos.adapters.claude.holds import Held
from libos.adapters.exchange import Exchange
from libos.adapters.relay import Relay
from libos.adapters.wire import Asked
from libos.errors import BadInput, LibosError

UNRECORDED = "With record=False, libos gates only the tools."
_HOST = "127.0.0.1"
_CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")
_ROUTES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_HOP = ("host", "connection", "keep-alive", "content-length", "accept-encoding")
_relays: "WeakValueDictionary[str, Models]" = WeakValueDictionary()


class Models:
    """`using` holds the session for one of Claude's. It adds to `variables`, which are for Claude
    Code, what sends it here.
    """

    def __init__(
        self,
        env: Mapping[str, str],
        using: Callable[[str], AbstractContextManager[Held]],
        variables: dict[str, str],
    ) -> None:
        for name in (f"CLAUDE_CODE_USE_{cloud}" for cloud in _CLOUDS):
            if env.get(name, "").lower() not in ("", "0", "false", "no", "off"):
                raise BadInput(f"libos can't record model calls under {name}. {UNRECORDED}")
        for name in env:
            if name.upper() in _ROUTES and env[name] != os.environ.get(name):
                raise BadInput(f"This process makes the model calls, so set {name} in its own env.")
        self.using, self._token, self._variables = using, secrets.token_urlsafe(), variables
        self.base = (env.get("ANTHROPIC_BASE_URL") or "https://api.anthropic.com").rstrip("/")
        if not re.match(r"https?://[^/]", self.base):
            raise BadInput("ANTHROPIC_BASE_URL must begin with http:// or https://, and a host.")
        _relays[self._token] = self
        direct = ",".join(filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), _HOST]))
        variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), direct)
        self.listen()
        self.serve()

    def listen(self) -> None:
        """In this OS process, with connections of its own."""
        vars(self).pop("client", None)
        port = _server(os.getpid()).server_address[1]
        self._variables["ANTHROPIC_BASE_URL"] = f"http://{_HOST}:{port}/{self._token}"

    def serve(self) -> None:
        """Apart from `listen`, as a fork that never uses the relay must not be given a thread."""
        _server(os.getpid()).start()

    @cached_property
    def client(self) -> httpx2.Client:
        return httpx2.Client(timeout=limits.CLAUDE_SILENT_SECONDS)


def _after_fork() -> None:
    """The parent's relay would know nothing of a worker's runs."""
    for models in [*_relays.values()]:
        models.listen()


os.register_at_fork(after_in_child=_after_fork)


class _Server(ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 256

    def __init__(self) -> None:
        super().__init__((_HOST, 0), _Handler)
        self._started = threading.Lock()

    def start(self) -> None:
        if self._started.acquire(False):
            threading.Thread(target=self.serve_forever, args=(None,), daemon=True).start()


@cache
def _server(pid: int) -> _Server:
    """One for each OS process."""
    return _Server()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = limits.CLAUDE_SILENT_SECONDS
    _begun = False

    def log_message(self, *_: object) -> None:
        """Its lines would show the token."""

    def handle(self) -> None:
        with suppress(OSError):  # Claude Code has gone
            self.handle_one_request()

    def do_POST(self) -> None:
        token, _, path = self.path[1:].partition("/")
        length = self.headers.get("transfer-encoding") or self.headers.get("content-length", "0")
        if not (models := _relays.get(token)):
            return self._refuse(404, "There is nothing here.")
        if not length.isdecimal() or int(length) > limits.VALUE_BYTES:
            return self._refuse(400, "The request has no length, or is too long to record.")
        try:
            self._forward(models, path, self.rfile.read(int(length)))
        except (LibosError, httpx2.InvalidURL) as error:
            self._refuse(400, str(error))
        except httpx2.HTTPError as error:
            self._refuse(502, f"The model's server gave no answer: {type(error).__name__}.")

    do_GET = do_POST

    def _forward(self, models: Models, path: str, body: bytes) -> None:
        headers = [it for it in self.headers.items() if it[0].lower() not in _HOP]
        url = f"{models.base}/{path}"
        request = models.client.build_request(self.command, url, headers=headers, content=body)
        with models.using(self.headers.get("x-claude-code-session-id", "")) as held:
            run = held.proc.run
            run.check()
            asked = Asked("anthropic", httpx2.URL(models.base), request, run.secrets.scrub)
            asked.options.pop("metadata", None)  # the ids of the device, account and session
            if run.replaying:
                replays.align(run, asked)
            call = Exchange(run, asked, partial(models.client.send, stream=True), is_async=False)
            with closing(Relay(call, lambda _: None).send()) as response:
                self._begin(response.status_code, response.headers)
                for piece in response.iter_raw():
                    self._write(piece)
        self.wfile.write(b"0\r\n\r\n")

    def _begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._begun = True
        self.send_response(status)
        for header in {**headers, "transfer-encoding": "chunked", "connection": "close"}.items():
            self.send_header(*header)
        self.end_headers()

    def _write(self, piece: bytes) -> None:
        if piece:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))

    def _refuse(self, status: int, why: str) -> None:
        """A reply that has begun is left without its end, as a broken connection leaves it."""
        if not self._begun:
            self._begin(status, {"content-type": "application/json"})
            error = {"type": "api_error", "message": f"libos: {why}"}
            self._write(orjson.dumps({"type": "error", "error": error}))
            self.wfile.write(b"0\r\n\r\n")
