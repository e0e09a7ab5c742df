"""What a server answers: however it is cut up or compressed, no secret reaches the command."""

import gzip
from contextlib import contextmanager, suppress

from libos.errors import NetError
from libos.network.client import Exchange
from libos.network.messages import Headers, Request, Response
from libos.network.proxy import Client
from libos.network.routes import Route
from libos.network.scrubbing import spellings
from libos.network.secrets import Secrets
from libos.network.wire import Switch, Wire
from tests.fuzz.mutations import of_text
from tests.fuzz.sockets import Recorded

VALUES = {"A": "tok/tok/tok+1", "B": "tok+1-and-more"}  # they overlap themselves and each other
SPELLINGS = sorted(each for value in VALUES.values() for each in spellings(value))
SEEDS = [
    b"3HTTP/1.1 200 OK\r\nX-Echo: tok/tok/tok+1\r\n\r\ntok/tok/tok/tok+1-and-more",
    b"5HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"4\r\ntok+\r\na\r\n1-and-more\r\n0\r\n\r\n",
    b"9HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n~tok+1-and-more",
    b"1HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 302 Found\r\nLocation: //other.example/a\r\n"
    b"Content-Type: text/plain; charset=utf-16\r\nContent-Length: 1\r\n\r\na",
]
FIELDS = ["Content-Length: 5", "Content-Encoding: br", "Transfer-Encoding: chunked"]
WORDS = [*"\r\n :~0", b"\xff", "\r\n", "tok", "tok/", "+1", "idna", "hex", "101", "204", "999"]
mutate = of_text([*SPELLINGS, *WORDS, *(f"\r\n{it}" for it in FIELDS)])
ASKED = b"GET http://example.com/ HTTP/1.1\r\nHost: example.com\r\n\r\n"


@contextmanager
def checking(folder):
    for name, value in VALUES.items():
        (folder / name).write_text(value)
    secrets = Secrets({name: {"file": name, "hosts": "example.com"} for name in VALUES}, folder)

    def check(data):
        """The first byte is how many arrive at once. What follows a ~ is compressed."""
        head, marked, rest = data[1:].partition(b"~")
        answer = head + (gzip.compress(rest, mtime=0) if marked else b"")
        server = Wire(Recorded(answer, 1 + sum(data[:1]) % 16))
        client = Client(sock := Recorded(ASKED), sock)
        with client.request() as request:
            exchange = Exchange(request, secrets, Switch(), plain=False)
        try:
            body = exchange._read(server, exchange._ask(server, Route("http", "", 0, False)))
        except (OSError, NetError) as error:
            seen = [str(error).encode()]
        else:
            record = client.relay(exchange.status, exchange.headers, body)
            seen = [sock.sent, record["body"]]
            read(request, record)
        for placeholder in secrets.env.values():  # whose last digit may complete one by chance
            seen = [piece for text in seen for piece in text.split(placeholder.encode())]
        assert not [each for each in SPELLINGS for text in seen if each in text]

    yield check


def read(request: Request, record):
    response = Response(
        request.url, record["status"], Headers.of(record["headers"]), record["body"]
    )
    assert isinstance(response.text, str)
    with suppress(ValueError):
        hop = request.redirected(response)
        assert hop is None or hop.url.startswith(("http://", "https://"))
