"""`agentctl hook claude` as a program: its failures, its server and its installer."""

import codecs
import json
import os
import resource
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from libos.adapters.claude import settings
from libos.cli import hook, hooking
from libos.errors import BadInput
from tests import stores

pytestmark = pytest.mark.slow
AGENTCTL = [sys.executable, "-m", "libos.cli"]


def ls(session, id="t"):
    call = {"tool_name": "Bash", "tool_input": {"command": "ls"}, "tool_use_id": id}
    return session.event("PreToolUse", **call)


def run(session, data, *words, program=AGENTCTL, **more):
    command = [*program, "hook", "claude", *(words or ("--policy", "policy.yaml"))]
    env = {"LIBOS_HOME": os.environ["LIBOS_HOME"], **stores.variable(), **session.env}
    return subprocess.run(
        command, input=data, capture_output=True, cwd=session.project, env=env, **more
    )


def after(code):
    return [sys.executable, "-c", f"import sys, libos.cli.hook; {code}; libos.cli.main()"]


def blocked(done, why):
    return (done.returncode, done.stdout) == (2, b"") and why in done.stderr.decode()


def test_parallel_calls_share_a_session_with_no_server(session, home):
    with hooking.serving(home):  # it leaves a dead socket
        pass
    with ThreadPoolExecutor(3) as pool:
        done = [*pool.map(lambda id: run(session, ls(session, id)), "abc")]
    assert all(b'"allow"' in each.stdout for each in done), done
    assert len(session.steps) == 3


def test_a_server_answers_a_client_that_loads_no_kernel(session, home):
    program = after("sys.modules['libos.kernel'] = sys.modules['click'] = None")
    assert blocked(run(session, ls(session), program=program), "ModuleNotFoundError")
    serve = subprocess.Popen([*AGENTCTL, "serve", "--port", "0"], stderr=subprocess.PIPE)
    with serve:
        try:
            assert any(b"Serving the store" in line for line in serve.stderr)
            assert (home / hook.SOCKET).stat().st_mode & 0o777 == 0o600
            with ThreadPoolExecutor(8) as pool:
                done = [*pool.map(lambda n: run(session, ls(session, n), program=program), "abcde")]
        finally:
            serve.terminate()
    assert all(b'"allow"' in each.stdout for each in done), done
    assert len(session.steps) == 5


def test_every_failure_blocks(session, home):
    with hooking.serving(home):
        assert run(session, ls(session)).returncode == 0
        for data, why in [(b"", "not JSON"), (b"\xff", "not JSON"), (b"[]", "hook_event_name")]:
            assert blocked(run(session, data), why)
        assert blocked(run(session, session.event("PreToolUse")), "tool_name")
        assert blocked(run(session, ls(session), "--policy", "gone.yaml"), "gone.yaml")
        assert blocked(run(session, ls(session), "--policy", ""), "names no file")
        assert blocked(run(session, ls(session), "--polcy", "x"), "--polcy")
        older = after("libos.cli.hook.VERSION = b'older'")
        assert blocked(run(session, ls(session), program=older), "Restart it")
        session.env["LIBOS_SYSTEM_POLICY"] = session.policy
        assert blocked(run(session, ls(session)), "LIBOS_SYSTEM_POLICY")
        del session.env["LIBOS_SYSTEM_POLICY"]
        (session.project / "policy.yaml").write_text("default: maybe")
        assert blocked(run(session, ls(session)), "policy.yaml:1")
        call = {"tool_name": "Glob", "tool_input": {}, "tool_use_id": "t"}
        done = run(session, session.event("PostToolUse", **call))
    assert json.loads(done.stdout)["hookSpecificOutput"]["updatedToolOutput"]["filenames"] == []


@pytest.mark.sqlite
def test_a_full_disk_blocks(session):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    session.bash("ls")
    assert blocked(run(session, ls(session), preexec_fn=no_room), "store")


def test_a_server_that_hangs_or_dies_blocks(session, home):
    home.mkdir()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(home / hook.SOCKET))
        server.listen()
        threading.Thread(target=lambda: server.accept()[0].recv(1 << 16)).start()
        assert blocked(run(session, ls(session)), "no answer")
        hasty = after("libos.cli.hook.HOOK_SECONDS = 1")
        assert blocked(run(session, ls(session), program=hasty), "in 1 seconds")


def test_the_installer_keeps_what_is_there(tmp_path):
    theirs = {"matcher": "Bash", "hooks": [{"type": "command", "command": "lint é"}]}
    before = {"model": "x", "hooks": {"PreToolUse": [theirs], "Stop": []}}
    text = json.dumps(before, indent="\t", ensure_ascii=False) + "\n"
    data = codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()
    (real := tmp_path / "dotfile").write_bytes(data)
    real.chmod(0o600)
    (file := tmp_path / "settings.json").symlink_to(real)
    commands = ["agentctl hook claude", *["agentctl hook claude --policy p"] * 2]
    assert [settings.install(file, it, 60) for it in commands] == [True, True, False]
    first, ours = json.loads(file.read_bytes())["hooks"]["PreToolUse"]
    assert (first, ours["hooks"][0]["command"]) == (theirs, f"{commands[1]} || exit 2")
    assert [settings.install(file, None, 60) for _ in range(2)] == [True, False]
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (data, 0o600)


def test_the_installer_adds_to_the_sandbox_only_what_is_not_said(tmp_path, home, monkeypatch):
    theirs = {"allowUnsandboxedCommands": True, "filesystem": {"denyRead": ["~/notes"]}}
    (file := tmp_path / "settings.json").write_text(json.dumps({"sandbox": theirs}))
    settings.install(file, "agentctl hook claude", 60)
    saved = json.loads(file.read_text())
    assert saved["sandbox"]["enabled"] and saved["sandbox"]["allowUnsandboxedCommands"]
    assert saved["sandbox"]["filesystem"]["denyRead"] == ["~/notes", str(home)]
    saved["sandbox"]["enabled"] = False
    file.write_text(json.dumps(saved))
    monkeypatch.setenv("PATH", "")
    for command in ("agentctl hook claude", None):
        settings.install(file, command, 60)
        assert json.loads(file.read_text())["sandbox"] == theirs | {"enabled": False}
    if sys.platform == "linux":
        with pytest.raises(BadInput, match="Install bubblewrap and socat"):
            settings.install(tmp_path / "new.json", "agentctl hook claude", 60)


@pytest.mark.parametrize(
    "text",
    [
        "{,",
        "[]",
        '{"sandbox": true}',
        '{"sandbox": {"autoAllowBashIfSandboxed": true}}',
        '{"hooks": [1]}',
        '{"a": 1, "a": 2}',
        '{"disableAllHooks": true}',
    ],
)
def test_the_installer_leaves_a_file_that_it_cannot_use(tmp_path, text):
    (file := tmp_path / "settings.json").write_text(text)
    with pytest.raises(BadInput, match=r"settings\.json"):
        settings.install(file, "agentctl hook claude", 60)
    assert file.read_text() == text


def test_the_installed_command_blocks_once_its_program_is_gone(session):
    assert run(session, b"", "--install", "--user").returncode == 0
    saved = json.loads(Path(session.env["HOME"], ".claude/settings.json").read_text())
    command = saved["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
    gone = command.replace(sys.executable, f"{session.project}/gone")
    assert subprocess.run(gone, shell=True, capture_output=True).returncode == 2
