"""The database's URL reaches all that has to open the store, and its password nothing else."""

import json
import os
import subprocess
import sys

import pytest

import libos
from libos.adapters.mcp import config
from tests import stores
from tests.needs import needs_bubblewrap

pytestmark = pytest.mark.slow
PASSWORD = "hunter2-4f1b"


@pytest.fixture(autouse=True)
def url(postgres, monkeypatch, tmp_path):
    url = postgres.url(os.urandom(6).hex()).replace("postgres@", f"postgres:{PASSWORD}@")
    monkeypatch.setenv("LIBOS_DATABASE_URL", url)
    monkeypatch.chdir(tmp_path)
    return url


def agentctl(*words):
    done = subprocess.run(
        [sys.executable, "-m", "libos.cli", *words], capture_output=True, text=True
    )
    assert PASSWORD not in done.stdout + done.stderr
    return done


@needs_bubblewrap
def test_no_sandbox_or_record_has_it(home):
    assert "PATH=" in agentctl("exec", "--", "sh", "-c", "env; cat /proc/*/environ").stdout
    assert "can't be passed in" in agentctl("exec", "--env=LIBOS_DATABASE_URL", "env").stderr
    assert PASSWORD.encode() not in stores.stored(home)


def test_no_mcp_server_has_it(tmp_path):
    [server] = config.from_words(["server"], None, False).values()
    assert "PATH" in server.env and PASSWORD not in repr(server)
    entry = {"command": "server", "env": {"URL": "${LIBOS_DATABASE_URL}"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"sql": entry}}))
    with pytest.raises(libos.BadInput, match="a URL of its own") as caught:
        config.read("mcp.json")
    assert PASSWORD not in str(caught.value)


def test_claudes_shell_does_not_inherit_it():
    from claude_agent_sdk import ClaudeAgentOptions

    from libos.adapters.claude import govern

    assert govern(ClaudeAgentOptions()).env["LIBOS_DATABASE_URL"] == ""


@pytest.mark.parametrize("served", [False, True])
def test_an_installed_hook_finds_it_though_claude_has_none(
    url, home, tmp_path, monkeypatch, served
):
    from contextlib import nullcontext

    from libos.cli import hooking

    assert agentctl("hook", "claude", "--install").returncode == 0
    assert PASSWORD not in (text := (tmp_path / ".claude/settings.local.json").read_text())
    line = json.loads(text)["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
    monkeypatch.delenv("LIBOS_DATABASE_URL")
    event = {"hook_event_name": "PreToolUse", "session_id": "s", "cwd": str(tmp_path)}
    event |= {"tool_name": "Bash", "tool_use_id": "t", "tool_input": {"command": "true"}}

    def status():
        return subprocess.run(line, shell=True, input=json.dumps(event).encode()).returncode

    with hooking.serving(home) if served else nullcontext():
        assert status() == 0
        next(home.glob("stores/*/hook-url")).unlink()
        assert status() == 2
    with libos.Kernel(database=url) as kernel:
        assert len(kernel.ps(all=True)) == 1 and not (home / "log.db").exists()


def test_doctor_warns_of_a_role_that_could_delete_records(url, home, monkeypatch):
    from libos.cli import doctor

    [(schema,)] = stores.alter(home, "SHOW search_path")
    schema, role = schema.split(",")[0], f"run_{os.urandom(4).hex()}"
    stores.alter(home, f"CREATE ROLE {role} LOGIN")
    assert agentctl("database", "migrate", "--role", role).returncode == 0
    said = agentctl("doctor").stdout
    assert "postgres is a superuser" in said and "Turn on fsync" in said
    for change, warns in (("SELECT 1", False), (f"ALTER SCHEMA {schema} OWNER TO {role}", True)):
        monkeypatch.setenv("LIBOS_DATABASE_URL", url)
        stores.alter(home, change)
        monkeypatch.setenv("LIBOS_DATABASE_URL", url.replace("postgres:", f"{role}:", 1))
        assert ("warning" in doctor._try(doctor._role)) == warns
