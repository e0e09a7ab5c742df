"""The official client, through the gateway, with the real reference servers."""

import json
import subprocess
import unicodedata

import pytest

import libos
from tests.adapters.mcp.clients import agentctl, gateway, official, policy, reference, steps, text
from tests.needs import needs_bubblewrap, needs_program
from tests.stores import stored

pytestmark = [pytest.mark.slow, needs_program("npm")]
SECRET = "s3cr3t"
KEYS = {"effect": "deny", "op": ["fs.read", "fs.write"], "target": ["**/*.key", "vault"]}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    files = {"notes.md": "hello", "docs/a.md": "a"}
    for name, content in (files | dict.fromkeys([".env", "deep/b.key", "vault/c"], SECRET)).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


class Tools:
    def __init__(self, client, **fixed):
        self.client, self.fixed = client, fixed

    async def __call__(self, tool, /, **args):
        result = await self.client.call_tool(tool, self.fixed | args)
        assert SECRET not in str(result)
        self.failed = result.is_error
        return result.content[0].text

    async def refuses(self, tool, /, **args):
        return (await self(tool, **args)).startswith(("Denied", "Invalid call")) and self.failed


def is_stored(home):
    return SECRET.encode() in stored(home)


async def test_a_denied_file_is_denied_through_the_filesystem_server(project, monkeypatch):
    monkeypatch.setenv("LIBOS_HOME", str(home := project / "store"))
    (project / "link").symlink_to(".env")
    (project / "door").symlink_to("vault")
    (project / unicodedata.normalize("NFD", "é")).symlink_to(".env")
    (project.parent / "outside").write_text(SECRET)
    frozen = {"effect": "deny", "op": "fs.write", "target": "frozen/a.md"}
    words = (
        *policy(project, KEYS, frozen),
        "--",
        *reference("filesystem"),
        project,
        project.parent,
    )
    async with official("/", *words) as client:
        call = Tools(client)
        assert len((await client.list_tools()).tools) == 14
        assert await call("read_text_file", path="notes.md") == "hello"
        hidden = (".env", "link", "door/c", "docs/../deep/b.key", "é", "../outside", "store/key")
        for path in (*hidden, f"{project}/.env", "~/.ssh/id_rsa"):
            for tool in ("read_text_file", "read_file", "read_media_file", "get_file_info"):
                assert await call.refuses(tool, path=path), (tool, path)
            assert await call.refuses("read_multiple_files", paths=["notes.md", path])
            assert await call.refuses("write_file", path=path, content="x")
            assert await call.refuses("edit_file", path=path, edits=[], dryRun=True)
            assert await call.refuses("move_file", source=path, destination="free")
        assert await call.refuses("move_file", source="deep", destination="free")
        assert await call.refuses("move_file", source="docs", destination="frozen")
        assert await call.refuses("write_file", path="policy.yaml", content="default: permit")
        assert await call.refuses("create_directory", path=".git/hooks")
        assert await call.refuses("list_directory", path="door")

        listings = [
            await call("list_directory", path="."),
            await call("list_directory_with_sizes", path="."),
            await call("directory_tree", path="."),
            await call("search_files", path=".", pattern="**"),
        ]
        for listing in listings:
            assert "notes.md" in listing and "deep" in listing
            assert not [name for name in (".env", "b.key", "vault", "store") if name in listing]
        assert json.loads(listings[2])

        await call("create_directory", path="new")
        await call("write_file", path="new/n.md", content="one")
        await call("edit_file", path="new/n.md", edits=[{"oldText": "one", "newText": "two"}])
        await call("move_file", source="new", destination="moved")
    assert (project / "moved/n.md").read_text() == "two"
    assert (project / ".env").read_text() == SECRET
    assert not is_stored(home)
    assert {step.target.partition("/")[0] for step in steps()} == {"filesystem"}


async def test_a_clients_roots_do_not_move_what_a_path_means(project):
    from mcp import types

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri=(project / "vault").as_uri())])

    rules = policy(
        project,
        {"effect": "permit"},
        {"effect": "permit", "op": "fs.read", "target": "c"},
        default="deny",
    )
    words = (*rules, "--", *reference("filesystem"), ".")
    async with official(project, *words, list_roots_callback=roots) as client:
        call = Tools(client)
        while "vault" not in await call("list_allowed_directories"):
            pass
        await call("read_text_file", path="c")
        assert call.failed


@needs_program("git")
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_a_denied_file_is_denied_through_the_git_server(project, home, mode):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
        return subprocess.check_output(command, cwd=project, text=True).strip()

    for words in ("init -qb main", "add .", "commit -qm first", "branch old"):
        git(*words.split())
    git("mv", "deep/b.key", "docs/b.md")
    git("commit", "-qm", "moved")
    (project / "notes.md").write_text("changed")
    words = (*policy(project.parent, KEYS), "--", *reference("git"))
    async with official(project, *words, mode=mode) as client:
        assert client.protocol_version == {"legacy": "2025-11-25", "auto": "2026-07-28"}[mode]
        call = Tools(client, repo_path=".")
        assert "notes.md" in await call("git_status")
        assert "+changed" in await call("git_diff_unstaged")
        assert await call("git_show", revision="HEAD:notes.md") == "hello"
        blob, tree = git("rev-parse", "HEAD:.env", "HEAD:vault").split()
        for revision in (
            "old",
            "HEAD",
            "HEAD:.env",
            "old:./deep/b.key",
            blob,
            f"{tree}:c",
            ":.env",
        ):
            assert await call.refuses("git_show", revision=revision), revision
        for target in ("old", "HEAD:vault", tree, "--output=x"):
            assert await call.refuses("git_diff", target=target), target
        assert await call.refuses("git_checkout", branch_name="old")
        assert await call.refuses("git_log", repo_path="..")

        (project / ".env").write_text(f"{SECRET} too")
        assert await call.refuses("git_diff_unstaged")
        assert await call.refuses("git_diff_unstaged", repo_path="docs")
        for files in (["."], ["*env"], '[".env"]'):
            assert await call.refuses("git_add", files=files)
        await call("git_add", files=["notes.md"])
        assert "+changed" in await call("git_diff_staged")
        await call("git_commit", message="third")
        assert "+changed" in await call("git_show", revision="HEAD")
        await call("git_create_branch", branch_name="new")
        assert "Switched" in await call("git_checkout", branch_name="new")
        git("add", ".env")
        assert await call.refuses("git_diff_staged")
    assert not is_stored(home)


async def test_the_everything_server_works(tmp_path):
    from mcp import types

    async def sample(context, params):
        content = types.TextContent(type="text", text="Sampled.")
        return types.CreateMessageResult(role="assistant", content=content, model="m")

    async def elicit(context, params):
        return types.ElicitResult(action="decline")

    async def progress(done, total, message):
        seen.append(done)

    seen, options = [], {"sampling_callback": sample, "elicitation_callback": elicit}
    async with official(tmp_path, "--", *reference("everything"), **options) as client:
        call = Tools(client)
        assert await call("echo", message="hi") == "Echo: hi"
        assert "Sampled." in await call("trigger-sampling-request", prompt="p")
        assert "declined" in await call("trigger-elicitation-request")
        weather = await client.call_tool("get-structured-content", {"location": "Chicago"})
        assert "temperature" in weather.structured_content
        args = {"duration": 0.2, "steps": 2}
        await client.call_tool("trigger-long-running-operation", args, progress_callback=progress)
        assert seen == [1, 2]
        resource = (await client.list_resources()).resources[0]
        assert (await client.read_resource(resource.uri)).contents
        assert (await client.get_prompt("args-prompt", {"city": "Oslo"})).messages
    gated = {step.target.removeprefix("everything/") for step in steps()}
    assert gated > {"sampling:createMessage", "elicitation:create", "resources:read"}


async def test_servers_of_both_revisions_serve_one_client(project):
    import http.server
    import threading

    from mcp import MCPError

    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"A page.")

    asked, site = [], http.server.HTTPServer(("127.0.0.1", 0), Page)
    threading.Thread(target=site.serve_forever, daemon=True).start()
    origin = f"http://127.0.0.1:{site.server_port}"
    servers = {
        "web": {"command": [*reference("fetch"), "--ignore-robots-txt", "--allow-private-ips"]},
        "files": {"command": [*reference("filesystem"), "."]},
    }
    (project / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    async with official(project, "--config", "mcp.json", "--allow-net", f"{origin}/open") as client:
        call = Tools(client)
        assert "A page." in await call("fetch", url=f"{origin}/open", raw=True)
        assert await call.refuses("fetch", url=f"{origin}/open/../shut")
        with pytest.raises(MCPError, match="private address"):
            await client.get_prompt("fetch", {"url": f"{origin}/shut"})
        assert await call("read_text_file", path="notes.md") == "hello"
    site.shutdown()
    site.server_close()
    assert asked == ["/open"]


@needs_bubblewrap
def test_a_server_in_the_sandbox_sees_no_denied_file_and_writes_a_branch(project):
    words = [*reference("filesystem"), "."]
    options = ["--expose", words[1].rpartition("/.bin")[0]]
    servers = {"files": {"command": words, "sandbox": options, "map": False}}
    (project / "mcp.json").write_text(json.dumps({"servers": servers}))
    with gateway(project, *policy(project, KEYS), "--config", "mcp.json") as client:
        assert text(client.call("read_text_file", path="notes.md")) == "hello"
        for path in (".env", "deep/b.key"):
            assert "ENOENT" in text(client.call("read_text_file", path=path))
        client.call("write_file", path="new.md", content="new")
    assert not (project / "new.md").exists()
    with libos.Kernel() as kernel:
        (server,) = [each for each in kernel.ps(all=True) if each.name == "node"]
    assert agentctl("apply", server.pid).returncode == 0
    assert (project / "new.md").read_text() == "new"
