"""HTTP and TLS servers on loopback, and fixtures that keep a test from reaching anything else.

server = serve()                     # or serve(tls=True), which the host then trusts
server.routes["/hi"] = lambda request: request.reply(b"hello")
server.url, server.seen              # any other path echoes the request as JSON
"""

import json
import os
import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

from libos.network.certificates import Issuer


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.seen.append(Seen(self.command, self.path, headers, self.body))
        routes = self.server.routes
        routes.get(self.path.partition("?")[0], routes.get("*", Handler.echo))(self)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_CONNECT = serve

    def echo(self):
        method, path, headers, body = self.server.seen[-1]
        seen = {"method": method, "path": path, "headers": headers, "size": len(body)}
        self.reply(json.dumps(seen).encode())

    def start(self, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def reply(self, body=b"", status=200, **headers):
        self.start(status, content_length=len(body), **headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def stream(self, chunks, **headers):
        self.start(transfer_encoding="chunked", **headers)
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def hang_up(self):
        self.close_connection = True

    def tunnel_to(self, port):
        """Answer a CONNECT as a proxy would, with a connection to a port of loopback."""
        self.start()
        with socket.create_connection(("127.0.0.1", port)) as server:
            other = {server: self.connection, self.connection: server}
            while data := (ready := select.select([*other], [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        self.hang_up()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.socket.bind(self.server_address)
        self.server_activate()
        self.port, self._tls = self.socket.getsockname()[1], tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.routes, self.seen, self.connections = {}, [], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def finish_request(self, sock, address):
        with suppress(OSError), sock.dup() as bare:
            self.connections.append(bare)
            with self._tls.wrap_socket(sock, server_side=True) if self._tls else sock as sock:
                super().finish_request(sock, address)

    def drop_connections(self):
        for sock in self.connections:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def stop(self):
        self.shutdown()
        self.server_close()
        self.drop_connections()


@pytest.fixture
def names(monkeypatch):
    """The only names that resolve, each to its addresses. The host's proxy is out of the way."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    known, resolve = {"127.0.0.1": ["127.0.0.1"], "localhost": ["127.0.0.1"]}, socket.getaddrinfo

    def fake(host, *args, **options):
        addresses = known.get(host.decode() if isinstance(host, bytes) else host)
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [found for address in addresses for found in resolve(address, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", fake)
    return known


@pytest.fixture
def serve(names, monkeypatch, tmp_path_factory):
    """Starts servers. `tls` is True, or the host name to put in the certificate."""
    servers, issuer, roots = [], Issuer(), tmp_path_factory.mktemp("trust") / "roots.pem"
    roots.write_bytes(issuer.pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(roots))

    def start(tls=False):
        servers.append(Server(tls and issuer.context("127.0.0.1" if tls is True else tls)))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
