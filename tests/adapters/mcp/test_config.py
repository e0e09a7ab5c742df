"""Files of servers, as we and other clients write them."""

import json
import re

import pytest

from libos.errors import BadInput
from tests.adapters.mcp.clients import HERE, agentctl

pytestmark = pytest.mark.slow
FILES = {"command": "npx", "args": ["-y", "server", 8080], "env": {"KEY": "${KEY}", "ON": True}}


@pytest.fixture
def read(tmp_path, monkeypatch):
    from libos.adapters.mcp import config

    monkeypatch.setenv("KEY", "k")

    def read(text):
        (tmp_path / "mcp.json").write_bytes(text.encode())
        return config.read(tmp_path / "mcp.json")

    return read


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"mcpServers": {"my files": FILES}}, separators=(",", ":")),
        "\ufeff"
        + json.dumps({"mcpServers": {"my files": FILES}}, indent="\t").replace("\n", "\r\n"),
        json.dumps({"preferences": {}, "mcpServers": {"my files": FILES, "x": {"disabled": True}}}),
        json.dumps({"inputs": [], "servers": {"my files": {"type": "stdio", **FILES}}}),
        '{\n  // mine\n  "servers": {"my files": ' + json.dumps(FILES) + ",},\n}",
        "servers:\n my-files:\n  command: npx -y server 8080\n  env: {KEY: '${NO:-k}', ON: true}",
    ],
)
def test_files_load_alike(read, text):
    ((name, server),) = read(text).servers.items()
    assert (name, server.words) == ("my-files", ["npx", "-y", "server", "8080"])
    assert (server.env["KEY"], server.env["ON"]) == ("k", "true")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("  a: {comand: x}", "did you mean 'command'"),
        ("  a: {command: x, disabledTools: [rm]}", "unknown key"),
        ("  a: {command: x, url: 'https://a.example'}", "either"),
        ("  a: {command: x, env: {A: '${input:key}'}}", "not set"),
        ("  a: {type: sse, url: 'https://a.example'}", "streamable"),
        ("  a: {url: a.example}", "https://"),
        ("  a: {command: x, map: {t: {p: reed}}}", "'read'"),
        ("  a: {command: x, disabled: 'yes'}", "true or false"),
        ("polcy: p.yaml", "did you mean 'policy'"),
        ("policy:", "is empty"),
        ("  a: {args: [x]}", "either"),
        ("wait: 30", "like 90s"),
        ("grants: [{op: tol}]", "did you mean 'tool'"),
    ],
)
def test_a_fault_names_its_line(read, line, complaint):
    with pytest.raises(BadInput, match=f"mcp.json:3: .*{complaint}"):
        read(f"mcpServers:\n  ok: {{command: x}}\n{line}")


def test_a_file_cannot_start_its_own_gateway(read, monkeypatch):
    text = "servers: {a: {command: agentctl mcp --config mcp.json}}"
    for name, value in read(text).servers["a"].env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BadInput, match="the gateway itself"):
        read(text)


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("npx -y @modelcontextprotocol/server-filesystem@2026.8.31 .", "filesystem"),
        ("uvx mcp-server-git==1.2 --repository .", "git"),
        ("python3 -m mcp_server_time", "time"),
        ("uv run /srv/bank.py", "bank"),
        ("docker run -i --rm mcp/fetch", "fetch"),
        ("https://mcp.example.com/mcp", "mcp.example.com"),
    ],
)
def test_a_server_is_named_after_its_command(words, name):
    from libos.adapters.mcp.config import from_words

    assert [*from_words(words.split(), None, False)] == [name]


@pytest.mark.parametrize(
    "words", ["", "--listen x -- y", "--wait soon -- y", "--workspace /no/such -- y"]
)
def test_a_bad_command_line_is_one_error(tmp_path, words):
    ran = agentctl("mcp", *words.split(), cwd=tmp_path)
    assert ran.returncode == 2 and ran.stderr.count("Error") == 1, ran.stderr


def test_the_pages_files_load(read, monkeypatch):
    from libos import Policy
    from libos.adapters.mcp import config
    from libos.documents import Document
    from libos.kernel import images

    monkeypatch.setenv("TRACKER_TOKEN", "t")
    page = (HERE.parents[2] / "docs/mcp.md").read_text()
    client, rules, servers, image = re.findall(r"```(?:json|yaml)\n(.*?)```", page, re.DOTALL)
    assert read(client).servers and read(servers).servers
    assert Policy.parse(rules).rules
    assert Policy.load(config.read(HERE.parents[2] / "examples/mcp/servers.yaml").policy).rules
    assert images.parse(Document(image, "agent.yaml")).mcp
