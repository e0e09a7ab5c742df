"""Real programs in the real sandbox, whose only way out is the proxy."""

import base64
import threading

import pytest

import libos
from libos.network.secrets import Secrets
from libos.tools.builtin import RunCommand
from tests import loopback, origins, stores
from tests.needs import needs_bubblewrap, needs_program

pytestmark = [needs_bubblewrap, pytest.mark.slow]
names, serve = loopback.names, loopback.serve
VALUE = "tok-5f1c9e7a2b8d4c60"
PYTHON = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"
NODE = "fetch(process.argv[1]).then(r => r.text()).then(console.log)"
CLIENTS = {
    "curl": ["curl", "-fsS"],
    "python3": ["python3", "-c", PYTHON],
    "node": ["node", "-e", NODE],
    "git": ["sh", "-c", 'git clone -q "$0" /tmp/copy && cat /tmp/copy/greeting'],
}


@pytest.fixture
def kernel(names):
    with libos.Kernel() as kernel:
        yield kernel


@pytest.fixture
def attach(kernel, tmp_path):
    (tmp_path / "work").mkdir()

    def attach(*targets):
        grants = [{"op": ["exec", "fs.read", "fs.write"]}, {"op": "net", "target": [*targets]}]
        return kernel.attach("p", grants=grants, workspace=tmp_path / "work")

    return attach


@pytest.fixture
def repository(tmp_path):
    return origins.git_remote(tmp_path)


@needs_program("git")
@pytest.mark.parametrize("way", ["plain", "tunnelled", "inspected"])
@pytest.mark.parametrize("client", [pytest.param(c, marks=needs_program(c)) for c in CLIENTS])
def test_a_client_reaches_the_granted_server_and_no_other(
    kernel, attach, serve, repository, client, way
):
    granted, other = serve(tls=way != "plain"), serve(tls=way != "plain")
    granted.routes["*"] = other.routes["*"] = repository
    with attach(granted.url + "/repo/**" * (way == "inspected")) as proc:
        result = proc.sync(proc.exec([*CLIENTS[client], f"{granted.url}/repo"]))
        assert (result.exit_code, result.stdout.strip()) == (0, "hello"), result.stderr
        methods = {step.args["method"] for step in kernel.log(proc.pid) if step.op == "net"}
        assert methods == {"CONNECT" if way == "tunnelled" else "GET"}
        result = proc.sync(proc.exec([*CLIENTS[client], f"{other.url}/repo"]))
    assert result.exit_code != 0
    # Few clients print the body of a 403, so the result itself says what was refused.
    # A Node that ignores the proxy is refused by the sandbox's own loopback, and says so.
    told = result.stderr if client == "node" and not result.notes else "".join(result.notes)
    assert f"127.0.0.1:{other.port}" in told
    assert not other.connections


@needs_program("curl")
def test_a_model_is_told_what_the_proxy_refused(attach, serve):
    granted, other = serve(), serve()
    with attach(granted.url) as proc:
        told = proc.sync(RunCommand(command=f"curl -fs {other.url}/a?b").run(proc))
    assert told.startswith(f"Exit status 22.\nGET {other.url}/a: No grant")


@needs_program("git")
def test_git_logs_in_with_a_placeholder(kernel, attach, serve, repository, home, monkeypatch):
    monkeypatch.setenv("TOKEN", VALUE)
    server, login = serve(tls="git.example"), base64.b64encode(f"x:{VALUE}".encode())

    def guarded(request):
        if request.headers["authorization"] == f"Basic {login.decode()}":
            return repository(request)
        request.reply(status=401, www_authenticate='Basic realm="git"')

    server.routes["*"] = guarded
    upstream = serve()
    upstream.routes["git.example:443"] = lambda request: request.tunnel_to(server.port)
    monkeypatch.setenv("HTTPS_PROXY", upstream.url)
    with attach("https://git.example") as proc:
        proc.run.secrets = Secrets({"TOKEN": {"hosts": ["git.example"]}}, None)
        url = f"https://x:{proc.run.secrets.env['TOKEN']}@git.example/repo"
        result = proc.sync(proc.exec([*CLIENTS["git"], url]))
    assert result.stdout == "hello\n", result.stderr
    kernel.close()
    assert not any(each in stores.stored(home) for each in (login, VALUE.encode()))


@needs_program("curl")
def test_a_stream_is_live_discreet_and_replays_without_its_server(
    kernel, attach, serve, home, monkeypatch
):
    monkeypatch.setenv("TOKEN", VALUE)
    server, seen, outputs = serve(tls=True), threading.Event(), []

    def events(request):
        yield b"first\n"
        assert seen.wait(20)
        yield request.headers["authorization"].encode()

    server.routes["/"] = lambda request: request.stream(events(request), set_cookie="crumb-123")
    server.routes["/seen"] = lambda request: (seen.set(), request.reply())
    secrets = Secrets({"TOKEN": {"hosts": [server.url]}}, None)
    command = (
        f"curl -sSN -D /dev/stderr -H 'Authorization: {secrets.env['TOKEN']}' {server.url} | "
        f"{{ read line; curl -sS {server.url}/seen; cat; }}"
    )

    async def program(proc, goal=""):
        result = await proc.exec(command)
        outputs.append((result.stdout, "crumb" in result.stderr))

    with attach(server.url) as proc:
        proc.run.secrets = secrets
        proc.sync(program(proc))
    assert server.seen[0].headers["authorization"] == VALUE
    server.stop()
    kernel.replay(proc.pid, program)
    assert outputs == [(secrets.env["TOKEN"], False)] * 2
    kernel.close()
    assert not any(each in stores.stored(home) for each in (VALUE.encode(), b"crumb-123"))
