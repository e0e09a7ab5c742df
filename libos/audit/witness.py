"""A C2SP `tlog-witness`: it cosigns a log's head only if that extends the last one it cosigned."""

import fcntl
import os
import re
import socket
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any

from libos import limits
from libos.audit.keys import sync_path, write_durably
from libos.audit.merkle import Frontier, consistent
from libos.audit.notes import Head, Signer, Verifier
from libos.audit.proofs import tidy
from libos.errors import BadInput, Tampered

SIZE_TYPE = "text/x.tlog.size"
PUBLIC_FILE = "witness.pub"
_EMPTY = Head(0, Frontier().root())
_REQUEST = re.compile(r"old (0|[1-9][0-9]{0,18})\n((?:[A-Za-z0-9+/]{43}=\n){0,63})\n(.+)", re.S)


def _cosigned(seconds: int, text: str) -> bytes:
    return f"cosignature/v1\ntime {seconds}\n{text}".encode()


class Cosignatory(Verifier):
    """A witness's public key, for C2SP `tlog-cosignature`."""

    KIND, WHAT = b"\x04", "a witness's Ed25519 key"

    def message(self, text: str, signature: bytes) -> tuple[bytes, bytes]:
        return _cosigned(int.from_bytes(signature[:8]), text), signature[8:]


def cosignatory(text: str) -> Verifier:
    try:
        return Cosignatory.parse(text)
    except ValueError as error:
        raise BadInput(f"The witness's key can't be used: {error}.") from None


def check_cosigned(note: str | None, key: str) -> None:
    witness = cosignatory(key)
    if note is None:
        raise BadInput("--witness-key checks a head from `agentctl audit publish`: give --head.")
    try:
        witness.open_note(tidy(note))
    except ValueError as error:
        raise Tampered(f"The witness does not vouch for the given head, as {error}.") from None


class Witness:
    """Its folder has its key, and for each log the last head. One OS process uses it at a time."""

    def __init__(self, folder: Path, logs: Sequence[Verifier]) -> None:
        self._folder, self._logs, self._lock = folder, logs, threading.Lock()
        if not (secret := folder / "witness.key").exists():
            write_durably(secret, f"{os.urandom(32).hex()}\n".encode())
        try:
            self._signer = Signer(bytes.fromhex(secret.read_text()))
        except ValueError:
            raise BadInput(f"{secret} is not a witness's key. Name another folder.") from None
        named = self._signer.verifier
        self.key = Cosignatory(named.name.replace("libos/", "libos-witness/"), named.public)
        write_durably(folder / PUBLIC_FILE, f"{self.key}\n".encode(), 0o644)

    def add(self, body: bytes) -> tuple[int, str]:
        """The status and text of the answer to `add-checkpoint`."""
        parts = None
        with suppress(UnicodeError):
            parts = _REQUEST.fullmatch(body.decode())
        if not parts:
            return 400, "Send an old size, a proof, an empty line and a checkpoint.\n"
        old, proof, note = int(parts[1]), [*map(b64decode, parts[2].split())], parts[3]
        if not (keys := [key for key in self._logs if note.startswith(f"{key.name}\n")]):
            return 404, "This witness does not know that log.\n"
        for key in keys:
            with suppress(ValueError):
                head, text = key.open_head(note), key.open_note(note)
                break
        else:
            return 403, "It is not a checkpoint signed by a key that this witness trusts.\n"
        if old > head.size:
            return 400, "The old size is over the checkpoint's.\n"
        path = self._folder / f"{sha256(key.name.encode()).hexdigest()}.head"
        with self._lock:
            last = _last(path)
            if old != last.size or (old == head.size and head != last):
                return 409, f"{last.size}\n"
            if not consistent(old, head.size, proof, last.root, head.root) if old else proof:
                return 422, "The proof does not show that the log has only grown.\n"
            write_durably(path, note.encode())
            now = int(time.time())
        signature = self.key.id + now.to_bytes(8) + self._signer.signature(_cosigned(now, text))
        return 200, f"— {self.key.name} {b64encode(signature).decode()}\n"


def _last(path: Path) -> Head:
    try:
        _, size, root, *_ = path.read_bytes().split(b"\n")
    except FileNotFoundError:
        return _EMPTY
    return Head(int(size), b64decode(root))


class _Handler(BaseHTTPRequestHandler):
    server: "Server"
    protocol_version, timeout = "HTTP/1.1", limits.WITNESS_SECONDS

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if self.path != "/add-checkpoint":
            return self.send_error(404)
        if not re.fullmatch("[0-9]{1,18}", length):
            return self.send_error(411)
        if int(length) > limits.WITNESS_BYTES:
            return self.send_error(413)
        body = self.rfile.read(int(length))
        try:
            status, text = self.server.witness.add(body)
        except (OSError, ValueError):
            status, text = 500, "The witness can't read or write its folder.\n"
        self.send_response(status)
        self.send_header(
            "Content-Type", SIZE_TYPE if status == 409 else "text/plain; charset=utf-8"
        )
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """A stranger's requests are not for the terminal."""


class Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = limits.WITNESS_CONNECTIONS

    def __init__(self, witness: Witness, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.witness = witness
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return threading.active_count() <= limits.WITNESS_CONNECTIONS


@contextmanager
def listening(folder: Path, logs: Sequence[Verifier], host: str, port: int) -> Iterator[Server]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    sync_path(folder.absolute().parent)
    with open(os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"Another witness is using {folder}. Stop it first.") from None
        witness = Witness(folder, logs)
        try:
            server = Server(witness, host, port)
        except OSError as error:
            why = f"Port {port} of {host} can't be used: {error.strerror}"
            raise BadInput(f"{why}. Give another --port or --host.") from None
        with server:
            yield server
