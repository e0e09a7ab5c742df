import asyncio
import base64
import gzip
import socket
import threading

import pytest

import libos
from libos.errors import Deferred, Denied, InvalidCall, NetError
from libos.kernel.primitives import net
from libos.network.secrets import Secrets
from tests import loopback, stores

names, serve = loopback.names, loopback.serve
VALUE = "tok-5f1c9e7a2b8d4c60"


@pytest.fixture
def kernel(names):
    with libos.Kernel() as kernel:
        yield kernel


def grants(*targets, **more):
    return [{"op": "net", "target": [getattr(each, "url", each) for each in targets], **more}]


def get(proc, *args, **options):
    return proc.sync(net.fetch(proc, *args, **options))


def redirect(status, location):
    return lambda request: request.reply(status=status, location=location)


@pytest.mark.parametrize("tls", [False, True])
async def test_a_fetch_is_judged_recorded_and_shares_its_connection(kernel, serve, tls):
    server = serve(tls)
    server.routes["/a"] = lambda r: r.reply(b"\xe9", 404, content_type="text/plain; charset=latin1")
    async with kernel.attach("p", grants=grants(server)) as proc:
        response = await net.fetch(proc, f"{server.url}/x/../a#part")
        await net.fetch(proc, server.url, "post", {"Host": "other.example", "X-A": "1"}, "é")
        assert (await net.fetch(proc, server.url, "HEAD")).body == b""
    assert (response.status, response.text, response.url) == (404, "é", f"{server.url}/a")
    assert response.headers["Content-Type"].startswith("text/plain")
    post = server.seen[1]
    assert (post.headers["host"], post.body) == (f"127.0.0.1:{server.port}", "é".encode())
    assert len(server.connections) == 1
    log = kernel.log(proc.pid)
    assert [step.effect for step in log] == ["read", "external", "read"]
    assert log[1].args == {"method": "POST", "headers": {"x-a": "1"}, "body": "é"}


def test_a_grant_can_test_the_path_and_the_method(kernel, serve):
    server = serve()
    with kernel.attach("p", grants=grants(f"{server.url}/v1/**", args={"method": "GET"})) as proc:
        assert get(proc, f"{server.url}/v1/a").status == 200
        for path, method in [("/v1/a", "POST"), ("/v1/../b", "GET"), ("/v1/..%2fb", "GET")]:
            with pytest.raises(Denied, match="No grant"):
                get(proc, server.url + path, method)
    assert len(server.seen) == 1


@pytest.mark.parametrize(
    "bad",
    [
        {"url": "file:///etc/hostname"},
        {"url": 5},
        {"method": "GET /other"},
        {"method": "connect"},
        {"headers": {"A": "1\r\nHost: other"}},
        {"headers": {"A": 1}},
        {"headers": ["A"]},
        {"headers": {"X-HTTP-Method-Override": "DELETE"}},
        {"body": {"a": 1}},
    ],
)
def test_a_senseless_request_is_refused_on_the_record(kernel, serve, bad):
    server = serve()
    with kernel.attach("p", grants=grants(server)) as proc, pytest.raises(InvalidCall):
        get(proc, **{"url": server.url, **bad})
    assert [step.verdict for step in kernel.log(proc.pid)] == ["deny"]
    assert not server.connections


def test_redirects_are_judged_hop_by_hop(kernel, serve):
    first, second, third = serve(), serve(), serve()
    first.routes |= {"/": redirect(307, "/b"), "/b": redirect(302, f"{second.url}/c")}
    first.routes |= {"/out": redirect(302, third.url), "/loop": redirect(302, "/loop")}
    first.routes["/file"] = redirect(302, "file:///etc/hostname")
    headers = {"Authorization": "Bearer mine", "Private-Token": "mine", "Accept": "a/b"}
    with kernel.attach("p", grants=grants(first, second)) as proc:
        assert get(proc, first.url, "POST", headers, "data").url == f"{second.url}/c"
        assert len(kernel.log(proc.pid)) == 3
        with pytest.raises(Denied):
            get(proc, f"{first.url}/out")
        with pytest.raises(NetError, match="more than 10"):
            get(proc, f"{first.url}/loop")
        with pytest.raises(NetError, match="not a web URL"):
            get(proc, f"{first.url}/file")
    same, other = first.seen[1], second.seen[0]
    assert (same.method, same.body, same.headers["authorization"]) == (
        "POST",
        b"data",
        "Bearer mine",
    )
    assert (other.method, other.body, other.headers["accept"]) == ("GET", b"", "a/b")
    assert "mine" not in str(other.headers)
    assert not third.connections


def test_a_keyed_fetch_happens_once_with_all_its_hops(kernel, serve):
    server = serve()
    server.routes["/"] = redirect(307, "/b")
    for _ in range(2):
        with kernel.attach("p", grants=grants(server), session=True) as proc:
            assert get(proc.keyed("order"), server.url, "POST").json()["path"] == "/b"
    assert len(server.seen) == 2


def test_resume_and_replay_need_no_server_and_credentials_are_not_stored(kernel, serve, home):
    server = serve()
    server.routes["*"] = lambda request: request.reply(b"hello")
    seen = []

    async def program(proc, goal=""):
        login = server.url.replace("//", "//ann:my-password@")
        seen.append(await net.fetch(proc, login, "POST", {"Cookie": "my-session"}))

    proc = kernel.attach("p", grants=grants(server))
    proc.sync(program(proc))
    proc.detach()
    server.stop()
    with kernel.attach("p", resume=True) as proc:
        proc.sync(program(proc))
    kernel.replay(proc.pid, program)
    assert seen == [seen[0]] * 3
    basic = base64.b64encode(b"ann:my-password")
    assert server.seen[0].headers["authorization"] == f"Basic {basic.decode()}"
    kernel.close()
    assert not any(each in stores.stored(home) for each in (basic, b"my-pass", b"my-session"))


@pytest.mark.parametrize("how", ["hangs up", "is silent"])
def test_an_unanswered_write_is_unknown_and_a_read_is_an_error(kernel, serve, monkeypatch, how):
    monkeypatch.setattr("libos.limits.FETCH_SECONDS", 0.2)
    server = serve()
    server.routes["/"] = lambda request: request.hang_up() if how == "hangs up" else None
    with kernel.attach("p", grants=grants(server), on_defer="raise") as proc:
        with pytest.raises(NetError, match="gave no answer"):
            get(proc, server.url)
        with pytest.raises(Deferred):
            get(proc, server.url, "POST")
        [request] = kernel.approvals()
        assert request.kind == "unknown"
        kernel.resolve(request.id, "done", "it arrived")
        assert get(proc, server.url, "POST").text == "it arrived"
    assert [each.method for each in server.seen] == ["GET", "POST"]


def test_a_write_that_never_left_is_a_plain_error(kernel, serve):
    gone, impostor = serve(), serve(tls="other.example")
    gone.stop()
    failures = {
        gone.url: "refused",
        "http://none.example": "not known",
        impostor.url: "certificate",
    }
    with kernel.attach("p", grants=grants(*failures), on_defer="raise") as proc:
        for url, why in failures.items():
            with pytest.raises(NetError, match=f"Can't reach .*{why}"):
                get(proc, url, "POST")
    assert not kernel.approvals()


def test_a_connection_that_the_server_dropped_is_replaced(kernel, serve):
    server = serve()
    with kernel.attach("p", grants=grants(server), on_defer="raise") as proc:
        for method in ("GET", "POST", "GET"):
            assert get(proc, server.url, method).status == 200
            server.drop_connections()


async def test_cancelling_a_read_ends_its_connection(kernel, serve):
    server, asked, closed = serve(), threading.Event(), threading.Event()
    server.routes["/"] = lambda request: (asked.set(), request.rfile.read(), closed.set())
    async with kernel.attach("p", grants=grants(server)) as proc:
        task = asyncio.create_task(net.fetch(proc, server.url))
        await asyncio.to_thread(asked.wait, 10)
        task.cancel()
        assert await asyncio.to_thread(closed.wait, 10)


def test_bodies_are_decompressed_within_a_bound(kernel, serve, monkeypatch):
    monkeypatch.setattr("libos.limits.FETCH_BYTES", 1 << 20)
    server, full = serve(), gzip.compress(bytes(1 << 19))
    bodies = {"/two": full * 2, "/bomb": full * 1000, "/short": full[:-9], "/bad": b"plain"}
    server.routes["*"] = lambda r: r.reply(bodies[r.path], content_encoding="gzip")
    with kernel.attach("p", grants=grants(server)) as proc:
        assert get(proc, f"{server.url}/two").body == bytes(1 << 20)
        for path, why in [
            ("/bomb", "is over"),
            ("/short", "cut short"),
            ("/bad", "not compressed"),
        ]:
            with pytest.raises(NetError, match=f"answered 200, but .*{why}"):
                get(proc, server.url + path)


@pytest.mark.parametrize(
    ("url", "addresses"),
    [
        ("http://169.254.169.254/", []),
        ("http://0x7f.1/", []),
        ("http://[::ffff:10.0.0.1]/", []),
        ("http://inner.example/", ["10.0.0.1"]),
        ("http://inner.example/", ["8.8.8.8", "fd00::1"]),
    ],
)
def test_a_wildcard_does_not_reach_a_private_address(kernel, names, monkeypatch, url, addresses):
    names["inner.example"] = addresses
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it tried to connect"))
    with kernel.attach("p", grants=grants("*", "*.example")) as proc, pytest.raises(Denied) as no:
        get(proc, url)
    assert no.value.rules == ["baseline-private-net"]


def test_a_grant_that_names_the_host_opens_it_for_as_long_as_it_lasts(kernel, serve, names):
    server, names["inner.example"] = serve(), ["127.0.0.1"]
    for url in (server.url, f"http://inner.example:{server.port}"):
        with kernel.attach("p", grants=grants("*") + grants(url, uses=1)) as proc:
            assert get(proc, url).status == 200
            with pytest.raises(Denied, match="baseline-private-net"):
                get(proc, url)
    assert len(server.seen) == 2


def test_a_policy_can_disable_the_rule(serve, names, tmp_path):
    server, names["inner.example"] = serve(), ["127.0.0.1"]
    (policy := tmp_path / "p.yaml").write_text("default: permit\ndisable: [baseline-private-net]")
    with libos.Kernel(policy=policy) as kernel, kernel.attach("p", grants=grants("*")) as proc:
        assert get(proc, f"http://inner.example:{server.port}").status == 200


def test_a_name_is_resolved_once_and_only_after_the_permit(kernel, serve, names, monkeypatch):
    server, names["inner.example"] = serve(tls="inner.example"), ["127.0.0.1"]
    asked, resolve = [], socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *a, **k: asked.append(a[0]) or resolve(*a, **k)
    )
    with kernel.attach("p", grants=grants("inner.example")) as proc:
        with pytest.raises(Denied):
            get(proc, "https://data.other.example")
        assert get(proc, f"https://inner.example:{server.port}").status == 200
    assert asked == [b"inner.example"]


def test_the_hosts_proxy_is_honoured(kernel, serve, names, monkeypatch):
    proxy, secure, near = serve(), serve(tls="far.example"), serve()
    proxy.routes["far.example:443"] = lambda request: request.tunnel_to(secure.port)
    proxy.routes["far.example:444"] = lambda request: request.reply(status=407)
    names["near.example"] = ["127.0.0.1"]
    for name in ("http_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, proxy.url.replace("//", "//ann:p%40ss@"))
    monkeypatch.setenv("NO_PROXY", "a.example, near.example")
    with kernel.attach("p", grants=grants("far.example", "near.example", near)) as proc:
        assert get(proc, "http://far.example/a?b").json()["path"] == "http://far.example/a?b"
        assert "proxy-authorization" not in get(proc, "https://far.example").json()["headers"]
        with pytest.raises(NetError, match="proxy answered 407"):
            get(proc, "https://far.example:444", "POST")
        get(proc, f"http://near.example:{near.port}")
        get(proc, near.url)
    logins = [each.headers["proxy-authorization"] for each in proxy.seen]
    assert logins == ["Basic " + base64.b64encode(b"ann:p@ss").decode()] * 3
    assert len(near.seen) == 2


def test_discreet_a_secret_goes_out_in_headers_and_never_comes_back(
    kernel, serve, home, monkeypatch
):
    monkeypatch.setenv("TOKEN", VALUE)
    server, other, value = serve(tls=True), serve(), VALUE.encode()
    server.routes |= {
        "/head": lambda r: r.reply(x_echo=VALUE, set_cookie="session=crumb-123"),
        "/gzip": lambda r: r.reply(gzip.compress(value), content_encoding="gzip"),
        "/split": lambda r: r.stream([value[:7], value[7:]]),
        "/brotli": lambda r: r.reply(b"opaque", content_encoding="br"),
        "/garbled": lambda r: r.wfile.write(value + b"\r\n\r\n"),
    }
    with kernel.attach("p", grants=grants(server, other)) as proc:
        proc.run.secrets = Secrets({"TOKEN": {"hosts": [server.url]}}, None)
        held = proc.run.secrets.env["TOKEN"]
        auth = {"Authorization": f"Bearer {held}"}
        echo = get(proc, f"{server.url}/?{held}", "POST", auth, held)
        assert echo.json()["headers"]["authorization"] == f"Bearer {held}"
        head = get(proc, f"{server.url}/head", headers=auth).headers
        assert (head["x-echo"], "set-cookie" in head) == (held, False)
        assert [get(proc, server.url + path).text for path in ("/gzip", "/split")] == [held] * 2
        for path in ("/brotli", "/garbled"):
            with pytest.raises(NetError) as error:
                get(proc, server.url + path)
            assert VALUE not in str(error.value)
        get(proc, other.url, headers=auth)
    sent = server.seen[0]
    assert sent.headers["authorization"] == f"Bearer {VALUE}"
    assert (sent.path, sent.body) == (f"/?{held}", held.encode())
    assert other.seen[0].headers["authorization"] == f"Bearer {held}"
    kernel.close()
    data = stores.stored(home)
    assert (held.encode() in data, value in data, b"crumb-123" in data) == (True, False, False)
