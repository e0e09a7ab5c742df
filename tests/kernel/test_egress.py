"""The proxy by itself, with the test's own code in the place of a sandboxed command."""

import http.client
import socket
import ssl
import struct
import threading
import time
import tracemalloc
from hashlib import sha256

import pytest

import libos
from libos.errors import Deferred
from libos.kernel.call import Call
from libos.kernel.egress import Egress
from libos.kernel.history import IDEMPOTENT
from libos.network.environment import BUNDLE, PROXY_PORT
from libos.network.secrets import Secrets
from tests import loopback, stores

names, serve = loopback.names, loopback.serve
VALUE = "tok-5f1c9e7a2b8d4c60"
ASK = "default: permit\nrules: [{id: ask, effect: defer, op: net, target: '*://*/ask'}]"


class Command(Call):
    op, effect, judged = "exec", IDEMPOTENT, False

    def __init__(self, proc, script, forward=()):
        super().__init__(proc.run, "script", {})
        self.proc, self.script, self.forward = proc, script, forward

    def perform(self):
        with Egress(self.proc, self, self.forward) as self.egress:
            self.script(self)
        if self.egress.unwinding:
            raise self.egress.unwinding

    def dial(self, port=PROXY_PORT):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            sock = socket.create_connection(listener.getsockname(), timeout=20)
            threading.Thread(target=self.egress.listeners[port], args=listener.accept()[:1]).start()
        return sock

    def http(self, port=PROXY_PORT):
        connection = http.client.HTTPConnection("127.0.0.1")
        connection.sock = self.dial(port)
        return connection

    def connect(self, server, name="127.0.0.1"):
        """With `name=None`, plain HTTP inside the tunnel."""
        connection = self.http()
        connection.sock.sendall(f"CONNECT 127.0.0.1:{server.port} HTTP/1.0\r\n\r\n".encode())
        assert connection.sock.recv(4096).startswith(b"HTTP/1.1 200")
        if name:
            trust = ssl.create_default_context(cadata=self.egress.files[BUNDLE].decode())
            trust.verify_flags |= ssl.VERIFY_X509_STRICT
            connection.sock = trust.wrap_socket(connection.sock, server_hostname=name)
        return connection

    def raw(self, data):
        with self.dial() as sock:
            sock.sendall(data.encode())
            return sock.makefile("rb").read().decode()


def ask(connection, url, method="GET", body=None, **headers):
    connection.request(method, url, body, headers)
    response = connection.getresponse()
    return response.status, response.read()


def run(proc, script, **options):
    """The command's egress. What the script raises is raised as it is."""
    command = Command(proc, script, **options)

    async def make():
        await proc._make(command)

    try:
        proc.sync(make())
    except libos.LibosError as error:
        raise command.cause or error from None
    return command.egress


def until(condition):
    deadline = time.monotonic() + 20
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


@pytest.fixture
def kernel(names, tmp_path):
    (tmp_path / "policy.yaml").write_text("default: permit")
    with libos.Kernel(policy=tmp_path / "policy.yaml") as kernel:
        yield kernel


@pytest.fixture
def attach(kernel, tmp_path):
    def attach(*targets, policy="default: permit", on_defer="wait", **more):
        (tmp_path / "policy.yaml").write_text(policy)
        grants = [{"op": "net", "target": each, **more} for each in targets]
        return kernel.attach("p", grants=grants, on_defer=on_defer)

    return attach


def children(kernel, proc):
    return [step for step in kernel.log(proc.pid) if step.parent]


def test_each_request_is_a_nested_call_and_a_denial_names_the_host(kernel, attach, serve):
    server, other = serve(), serve()

    def script(command):
        connection = command.http()
        assert ask(connection, f"{server.url}/a", Host="other.example")[0] == 200
        assert ask(connection, f"{server.url}/b", "HEAD") == (200, b"")
        assert ask(connection, f"{server.url}/c", "PUT", iter([b"ab", b"cd"]))[0] == 200
        status, body = ask(connection, other.url)
        assert status == 403
        assert f"{other.url}/: No grant" in body.decode()
        assert " 403 " in command.raw(f"CONNECT 127.0.0.1:{other.port} HTTP/1.0\r\n\r\n")

    with attach(server.url) as proc:
        egress = run(proc, script)
    assert [f"127.0.0.1:{other.port}" in each for each in egress.denials] == [True, True]
    assert [step.verdict for step in children(kernel, proc)] == ["permit"] * 3 + ["deny"] * 2
    assert server.seen[0].headers["host"] == f"127.0.0.1:{server.port}"
    assert (server.seen[2].body, len(server.connections), other.connections) == (b"abcd", 1, [])


def test_expect_continue_and_bad_requests(attach, serve):
    server, gone = serve(), serve()
    gone.stop()

    def script(command):
        with command.dial() as sock:
            head = "Host: x\r\nContent-Length: 2\r\nExpect: 100-continue"
            sock.sendall(f"POST {server.url} HTTP/1.1\r\n{head}\r\n\r\n".encode())
            assert sock.recv(4096).startswith(b"HTTP/1.1 100")
            sock.sendall(b"hi")
            assert sock.recv(4096).startswith(b"HTTP/1.1 200")
        for bad in (
            "nonsense",
            "GET /a",
            "GET ftp://a.example/",
            "CONNECT a@b:1",
            "CONNECT a:99999",
        ):
            assert command.raw(f"{bad} HTTP/1.1\r\nHost: x\r\n\r\n").startswith("HTTP/1.1 400")
        assert ask(command.http(), gone.url, "POST")[0] == 502

    with attach(server.url, gone.url) as proc:
        run(proc, script)
    assert [each.body for each in server.seen] == [b"hi"]


def test_an_origin_that_is_granted_whole_is_tunnelled(kernel, attach, serve):
    server = serve(tls=True)

    def script(command):
        assert command.egress.files[BUNDLE].count(b"BEGIN CERTIFICATE") == 1
        command.open = command.connect(server)
        assert [ask(command.open, path)[0] for path in ("/a", "/b")] == [200, 200]
        reset = command.connect(server).sock
        reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        reset.close()
        with pytest.raises(OSError):
            command.connect(server, name="other.example")

    with attach(server.url) as proc:
        egress = run(proc, script)
    steps = children(kernel, proc)
    assert [(s.args["method"], s.effect) for s in steps] == [("CONNECT", "external")] * 3
    assert [step.outcome for step in steps[:2]] == ["ok", "ok"]
    assert "another host, 'other.example'" in egress.denials[0]
    assert not kernel.approvals()


@pytest.mark.parametrize(
    ("grant", "rule"),
    [
        ({"path": "/open"}, None),
        ({"except": "*://*/closed"}, None),
        ({"args": {"method": "GET"}}, None),
        ({}, "target: '127.0.0.1/closed'"),
        ({}, "args: {method: POST}"),
        ({}, "when: \"target.endsWith('closed')\""),
    ],
)
def test_tls_is_ended_where_requests_have_to_be_told_apart(kernel, attach, serve, grant, rule):
    server, grant = serve(tls=True), {**grant}
    rules = f"rules: [{{id: r, effect: deny, op: net, {rule}}}]" if rule else ""

    def script(command):
        connection = command.connect(server)
        assert ask(connection, "/open")[0] == 200
        assert ask(connection, "/closed", "POST")[0] == 403

    target = server.url + grant.pop("path", "")
    with attach(target, policy=f"default: permit\n{rules}", **grant) as proc:
        egress = run(proc, script)
    assert [each.path for each in server.seen] == ["/open"]
    assert children(kernel, proc)[0].target == f"{server.url}/open"
    assert b"PRIVATE" not in egress.files[BUNDLE]


@pytest.mark.parametrize("scheme", ["http", "*"])
def test_plain_http_is_judged_even_inside_a_tunnel_or_sent_direct(attach, serve, scheme):
    server = serve()
    policy = "default: permit\nrules: [{id: r, effect: deny, op: net, target: 'http://*:*/closed'}]"

    def script(command):
        for connection in (command.connect(server, name=None), command.http(server.port)):
            assert [ask(connection, path)[0] for path in ("/open", "/closed")] == [200, 403]

    with attach(f"{scheme}://127.0.0.1:{server.port}", policy=policy) as proc:
        run(proc, script)
    assert [each.path for each in server.seen] == ["/open"] * 2


def test_a_response_streams_and_a_secret_stays_out_of_it(kernel, attach, serve, home, monkeypatch):
    monkeypatch.setenv("TOKEN", VALUE)
    server, seen = serve(tls=True), threading.Event()

    def events(token):
        yield b"data: first\n\n"
        assert seen.wait(20)
        yield from (token[:12], token[12:])

    server.routes["/"] = lambda request: request.stream(
        events(request.headers["authorization"].encode()), set_cookie="crumb-123"
    )

    def script(command):
        connection, held = command.connect(server), proc.run.secrets.env["TOKEN"]
        connection.request("GET", "/", headers={"Authorization": f"Bearer {held}"})
        response = connection.getresponse()
        assert response.read(13) == b"data: first\n\n"
        seen.set()
        assert (response.read().decode(), response.getheader("set-cookie")) == (
            f"Bearer {held}",
            None,
        )

    with attach(server.url) as proc:
        proc.run.secrets = Secrets({"TOKEN": {"hosts": ["127.0.0.1"]}}, None)
        run(proc, script)
    assert server.seen[0].headers["authorization"] == f"Bearer {VALUE}"
    kernel.close()
    data = stores.stored(home)
    assert (b"data: first" in data, VALUE.encode() in data, b"crumb" in data) == (
        True,
        False,
        False,
    )


@pytest.mark.slow
def test_large_bodies_pass_in_bounded_memory(kernel, attach, serve):
    server, block = serve(), bytes(range(256)) * 4096
    server.routes["/big"] = lambda request: request.stream([block] * 200)
    digest = sha256()

    def script(command):
        assert ask(command.http(), server.url, "PUT", iter([block] * 3))[0] == 200
        tracemalloc.start()
        (connection := command.http()).request("GET", f"{server.url}/big")
        response = connection.getresponse()
        while data := response.read(1 << 20):
            digest.update(data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 30 << 20

    with attach(server.url) as proc:
        run(proc, script)
    up, down = children(kernel, proc)
    assert server.seen[0].body == block * 3
    assert up.args["body"] == {"size": 3 << 20, "sha256": sha256(block * 3).hexdigest()}
    assert (down.result["size"], down.result["sha256"]) == (200 << 20, digest.hexdigest())
    assert down.result["body"] == block


def test_a_deferred_request_holds_its_connection_while_it_is_wanted(kernel, attach, serve):
    server = serve()

    def script(command):
        def deferred():
            (connection := command.http()).request("POST", f"{server.url}/ask")
            return connection, until(kernel.approvals)[0]

        connection, request = deferred()
        assert not server.seen
        kernel.approve(request.id)
        assert connection.getresponse().status == 200
        deferred()[0].close()
        until(lambda: not kernel.approvals())
        command.left_open = deferred()

    with attach(server.url, policy=ASK) as proc:
        run(proc, script)
    assert [step.outcome for step in children(kernel, proc)] == ["ok", "cancelled", "cancelled"]
    assert len(server.seen) == 1


def test_a_retried_command_is_answered_from_the_record_where_it_can_be(kernel, attach, serve):
    server, secure, big, statuses = serve(), serve(tls=True), bytes(2 << 20), []
    server.routes["/big"] = lambda request: request.reply(big)
    policy = ASK.replace("*://*", "http://*:*")

    def script(command):
        assert ask(command.http(), f"{server.url}/small", "POST")[0] == 200
        assert ask(command.http(), f"{server.url}/big") == (200, big)
        statuses.append(ask(command.http(), f"{server.url}/big", "POST")[0])
        assert ask(command.connect(secure), "/")[0] == 200
        (connection := command.http()).request("GET", f"{server.url}/ask")
        statuses.append(connection.sock.recv(12))

    with attach(server.url, secure.url, policy=policy, on_defer="raise") as proc:
        with pytest.raises(Deferred) as deferred:
            run(proc, script)
        kernel.approve(deferred.value.id)
        with pytest.raises(Deferred, match="may or may not have happened") as deferred:
            run(proc, script)  # it has made a POST, so it runs again only on a person's word
        kernel.resolve(deferred.value.id, "retry")
        run(proc, script)
    assert statuses == [200, b"", 502, b"HTTP/1.1 200"]
    assert [f"{each.method} {each.path}" for each in server.seen] == [
        *("POST /small", "GET /big", "POST /big", "GET /big", "GET /ask")
    ]
    assert len(secure.seen) == 2


@pytest.mark.slow
def test_the_end_of_the_command_settles_every_call(kernel, attach, serve, monkeypatch):
    monkeypatch.setattr("libos.limits.PROXY_LATE_ANSWER_SECONDS", 1)
    server = serve()
    server.routes["/never"] = lambda request: None
    server.routes["/endless"] = lambda request: request.start(transfer_encoding="chunked")
    server.routes["/late"] = lambda request: (time.sleep(0.2), request.reply())
    asked = [("GET", "/never"), ("POST", "/never"), ("POST", "/endless"), ("POST", "/late")]

    def script(command):
        command.open = [command.http() for _ in asked]
        for at, (method, path) in enumerate(asked):
            command.open[at].request(method, server.url + path)
            until(lambda at=at: len(server.seen) > at)

    with attach(server.url) as proc:
        run(proc, script)
        steps = children(kernel, proc)
        assert [step.outcome for step in steps] == ["error", "unknown", "ok", "ok"]
        assert steps[2].result["broken"]


def test_a_forwarded_port_is_relayed_and_recorded(kernel, attach, serve):
    server = serve()

    def script(command):
        assert ask(command.http(server.port), "/")[0] == 200

    with attach() as proc:
        egress = run(proc, script, forward=[server.port])
    [step] = children(kernel, proc)
    assert (step.target, step.outcome) == (f"tcp://127.0.0.1:{server.port}", "ok")
    assert step.result["sent"] > 0 < step.result["received"]
    assert "127.0.0.1" in egress.env["NO_PROXY"]
