"""Streamable HTTP on both sides, and the official conformance suite. All of it is on loopback."""

import json
import re
import socket
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pytest

from tests.adapters.mcp.clients import (
    HELLO,
    HERE,
    STATELESS,
    Scripted,
    gateway,
    listening,
    official,
    reference,
    requests,
    steps,
    text,
    until,
)
from tests.needs import needs_program

pytestmark = pytest.mark.slow
CONFORMING = [sys.executable, str(HERE / "conforming.py")]


@contextmanager
def served(*words):
    with socket.create_server(("127.0.0.1", 0)) as sock:
        server = subprocess.Popen(
            [*CONFORMING, str(sock.fileno()), *words], pass_fds=[sock.fileno()]
        )
        url = f"http://127.0.0.1:{sock.getsockname()[1]}/mcp"
    with server:
        try:
            yield url
        finally:
            server.kill()


@pytest.fixture(scope="module")
def direct():
    with served() as url:
        yield url


def score(url, revision, folder):
    """The status of every check of every scenario."""
    options = ["--url", url, "--suite", "all", "--spec-version", revision, "--output-dir", folder]
    subprocess.run([*reference("conformance"), "server", *options], capture_output=True)
    return Counter(
        (re.sub(r"-\d{4}-\d\d-\d\dT.*", "", file.parent.name), check["id"], check["status"])
        for file in folder.glob("*/checks.json")
        for check in json.loads(file.read_text())
        if check["status"] != "INFO"
    )


@needs_program("npm")
@pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])
def test_the_conformance_suite_scores_the_same_through_the_gateway(tmp_path, direct, revision):
    wanted = score(direct, revision, tmp_path / "direct")
    statuses = Counter(status for *_, status in wanted.elements())
    print(revision, statuses)
    assert statuses["SUCCESS"] > 70 and not statuses["FAILURE"]
    with listening(tmp_path, "--", direct) as url:
        assert score(url, revision, tmp_path / "through") == wanted
    assert len(steps()) > 15


@needs_program("npm")
def test_so_it_does_with_the_server_on_stdio(tmp_path, direct):
    with listening(tmp_path, "--", *CONFORMING) as url:
        through = score(url, "2026-07-28", tmp_path / "through")
    assert through == score(direct, "2026-07-28", tmp_path / "direct")


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_the_official_client_reaches_several_http_servers(tmp_path, direct, mode):
    from mcp import types

    async def elicit(context, params):
        return types.ElicitResult(action="accept", content={"name": "Ada", "username": "Ada"})

    servers = {name: {"type": "http", "url": direct} for name in "ab"}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    options = {"mode": mode, "elicitation_callback": elicit}
    async with official(tmp_path, "--config", "mcp.json", **options) as client:
        assert client.protocol_version == {"legacy": "2025-11-25", "auto": "2026-07-28"}[mode]
        asks = "test_elicitation" if mode == "legacy" else "test_input_required_result_elicitation"
        assert "Ada" in (await client.call_tool(f"b__{asks}")).content[0].text
        result = await client.call_tool("a__test_headers", {"region": " é"})
        assert result.content[0].text == " é"
        assert "7" in (await client.read_resource("test://template/7/data")).contents[0].text
        if mode == "auto":
            async with client.listen(tools_list_changed=True) as changes:
                await client.call_tool("a__test_trigger_tool_change")
                assert "Tools" in repr(await anext(changes))
    assert "b/elicitation:create" in [step.target for step in steps()]


def test_a_stream_that_its_server_closes_is_taken_up_again(tmp_path):
    with served("resumable") as url, gateway(tmp_path, "--", url) as client:
        assert text(client.call("test_reconnection")) == "Done."


def test_a_server_that_cannot_be_reached_is_an_error(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/mcp?key=hidden"
        with gateway(tmp_path, "--", url, greet=False) as client:
            message = client.ask("initialize", **HELLO)["error"]["message"]
    assert "can't be reached" in message and "hidden" not in message


def test_a_session_that_its_server_has_forgotten_begins_again(tmp_path, monkeypatch):
    import httpx2

    from libos.limits import MCP_SESSIONS

    server = Scripted(tmp_path / "a")
    with listening(tmp_path, "--", *server.words) as url, gateway(tmp_path, "--", url) as client:
        assert text(client.call("echo")) == "{}"
        with httpx2.Client() as http:
            for _ in range(MCP_SESSIONS):
                http.post(url, json={"jsonrpc": "2.0", "id": 1, "method": "initialize"})
        client.ask("ping")
        assert text(client.call("echo")) == "{}"
    assert requests() == []


def test_the_listener_admits_only_its_own_client(tmp_path):
    import httpx2

    server = Scripted(tmp_path / "a")
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
    call["params"] = {"name": "echo", "_meta": STATELESS}
    with listening(tmp_path, "--", *server.words) as secret, httpx2.Client() as http:
        url, _, token = secret.rpartition("/")
        assert url.startswith("http://127.0.0.1:")
        good = {"authorization": f"Bearer {token}", "mcp-protocol-version": "2026-07-28"}
        good |= {"mcp-method": "tools/call", "mcp-name": "echo", "content-type": "application/json"}

        def post(content=None, **headers):
            return http.post(url, content=content or json.dumps(call), headers=good | headers)

        assert post(authorization="").status_code == 401
        assert post(authorization=f"Bearer {token[:-1]}").status_code == 401
        for origin in (
            "https://other.example",
            "null",
            "http://localhost.other.example",
            "http://[",
        ):
            assert post(origin=origin).status_code == 403
        assert post(host="other.example").status_code == 403
        assert post(**{"mcp-name": "big"}).json()["error"]["code"] == -32020
        assert post(**{"content-type": "text/plain"}).status_code == 415
        assert post(b"{").json()["error"]["code"] == -32700
        assert post(b" " * 33 * 2**20).status_code == 413
        assert server.calls() == []
        assert text(post(origin="http://localhost:3000").json()) == "{}"

        call["params"]["name"] = good["mcp-name"] = "slow"
        with pytest.raises(httpx2.ReadTimeout):
            http.post(url, json=call, headers=good, timeout=1)
        (notice,) = until(lambda: server.heard("notifications/cancelled"))
        assert notice["params"]["requestId"] == server.heard("tools/call")[-1]["id"]
