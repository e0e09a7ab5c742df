"""What a command sends to the proxy: a server would read just the request that was judged."""

import io
from http.client import parse_headers

from libos.capabilities.urls import clean_url
from libos.network import secrets
from libos.network.client import Exchange
from libos.network.proxy import Client
from libos.network.routes import Route
from libos.network.wire import Malformed, Switch, Wire
from tests.fuzz.mutations import of_text
from tests.fuzz.sockets import Recorded

SEEDS = [
    b"GET http://a:b@example.com/a?b HTTP/1.1\r\nHost: other.example\r\nCookie: a\r\n\r\n" * 2,
    b"POST http://example.com:81/ HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n"
    b"Expect: 100-continue\r\n\r\nab",
    b"PUT http://example.com/ HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"2;x\r\nab\r\n0\r\nTrailer: a\r\n\r\n",
    b"CONNECT example.com:443 HTTP/1.1\r\nHost: a\r\n\r\n",
    b"~HEAD /a/../b HTTP/1.0\r\nAuthorization: Basic YTpi\r\n folded\r\n\r\n",
]
mutate = of_text(
    [
        *"\r\n \t\0:/\\@?#%[].~\x7f",
        b"\xff",
        b"\x85",
        "\r\n",
        "//",
        "%0d%0a",
        "connect",
        "ws://",
        "*",
    ]
    + [f"\r\n{it}: 1" for it in ("Content-Length", "Host", "X-HTTP-Method", "Upgrade", "TE")]
    + ["\r\nTransfer-Encoding: chunked", "\r\nConnection: close"]
)
ANSWER = b"HTTP/1.1 204 No Content\r\n\r\n"


def check(data):
    """After a ~, the connection is inside a tunnel."""
    tunnelled = data.startswith(b"~")
    whole, trickled = (requests(data[tunnelled:], tunnelled, size) for size in (65536, 7))
    assert [it for it in whole if it.method != "CONNECT"] == [
        it for it in trickled if it.method != "CONNECT"
    ]
    for request in whole:
        assert clean_url(request.url) == request.url
        request.args()
        if request.method != "CONNECT":
            check_sent(request)


def requests(data, tunnelled, size):
    sock, found = Recorded(data, size), []
    client = Client(sock, sock)
    if tunnelled:
        client.enter("https://example.com/", None)
    try:
        while True:
            with client.request() as request:
                found.append(request)
            if request.method == "CONNECT":
                break
            client.answer(200, [("Content-Length", "0")], b"")
            if not client.wire.next_cycle():
                break
    except Malformed as error:
        client.refuse(400, str(error))
        assert b"HTTP/1.1 400 " in sock.sent
    except ConnectionError:
        pass
    return found


def check_sent(request):
    """As the standard library's server reads it."""
    sock, scheme = Recorded(ANSWER), request.url.partition(":")[0]
    Exchange(request, secrets.NONE, Switch(), False)._ask(Wire(sock), Route(scheme, "", 0, False))
    file = io.BytesIO(sock.sent)
    method, target, _ = file.readline().decode().split()
    if sock.sent.count(b"\n") < 99:  # it takes no more headers
        headers = parse_headers(file)
        [host] = headers.get_all("host")
        [length] = headers.get_all("content-length", ["0"])
        assert (method, f"{scheme}://{host}{target}") == (request.method, request.url)
        assert "transfer-encoding" not in headers
        assert (int(length), file.read()) == (len(request.body), request.body)
