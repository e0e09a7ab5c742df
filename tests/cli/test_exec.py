"""`agentctl exec` and `command:` images, as their users meet them."""

import os
import re
import shutil
import signal
import socket
import subprocess
import termios
import threading
from pathlib import Path

import pytest

from tests import loopback, stores
from tests.cli.shell import AGENTCTL, Terminal, agentctl, data, environment, until
from tests.needs import needs_bubblewrap, needs_program

pytestmark = [needs_bubblewrap, pytest.mark.slow]
names, serve = loopback.names, loopback.serve
VALUE = "tok-5f1c9e7a2b8d4c60"


def sh(script, *options, **more):
    return agentctl("exec", *options, "--", "sh", "-c", script, **more)


def test_it_has_the_commands_streams_and_status_and_says_what_it_hid(folder, kernel):
    (folder / ".env").write_text(VALUE)
    done = sh("ls -A; printf 'out\\r\\033'; echo err >&2; touch made; exit 7", "--apply", status=7)
    (process,) = kernel.ps(all=True)
    assert done.stdout == "out\r\033"
    assert done.stderr.startswith(f"Started process {process.pid}.\nHidden from it: .env.\nerr\n")
    assert f"agentctl apply {process.pid}" in done.stderr
    assert os.listdir(folder) == [".env"]
    assert "Applied made" in sh("touch made", "--apply").stderr
    assert "needs `sh -c`" in agentctl("exec", "ls | wc", status=127).stderr


def test_it_works_in_a_pipeline_of_any_size():
    line = 'head -c 20000000 /dev/zero | "$0" exec cat | wc -c; "$0" exec yes | head -n 1'
    done = subprocess.run(["sh", "-c", line, AGENTCTL], capture_output=True, env=environment())
    assert done.stdout == b"20000000\ny\n"
    assert b"Traceback" not in done.stderr


def test_there_is_no_time_limit_unless_one_is_given(monkeypatch, tmp_path_factory):
    patch = tmp_path_factory.mktemp("patch")
    (patch / "sitecustomize.py").write_text("import libos.limits; libos.limits.EXEC_SECONDS = 0.1")
    monkeypatch.setenv("PYTHONPATH", str(patch))
    with open("usual.yaml", "w") as image:
        image.write("command: sleep 0.4")
    assert "time limit of 0.1 s" in agentctl("run", "usual.yaml", status=1).stderr
    agentctl("exec", "sleep", "0.4")
    done = sh("touch work; sleep 30", "--timeout", "0.3", status=137)
    assert "time limit of 0.3 s" in done.stderr
    assert data("apply", "sh", "--permitted")["applied"] == ["work"]


def test_a_shell_at_a_terminal_gets_its_size_and_ctrl_c():
    with Terminal(AGENTCTL, "exec", "env", "PS1=in>", "bash", "--norc", "--noediting") as terminal:
        termios.tcsetwinsize(terminal.master, (33, 111))
        terminal.reply("in>", "until stty size | grep 33; do sleep 0.02; done; touch made\n")
        terminal.expect("33 111")
        terminal.reply("in>", "sh -c 'echo $((6*7))x; exec sleep 30'\n")
        terminal.reply("42x", "\x03")
        terminal.reply("in>", "exit 5\n")
        assert terminal.status() == 5
        assert termios.tcgetattr(terminal.master)[3] & termios.ICANON
    assert [change["path"] for change in data("diff", "env")] == ["made"]


def test_ctrl_c_ends_a_plain_command_at_a_terminal():
    with Terminal(AGENTCTL, "exec", "sh", "-c", "echo $((6*7))x; exec sleep 30") as terminal:
        terminal.reply("42x", "\x03")
        assert terminal.status() == 130


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "kill", "closing"])
def test_interrupted_work_is_kept_aside(kernel, how):
    with Terminal(
        *("/bin/sh", "-c", 'exec "$@"' + " </dev/null" * (how != "closing"), "sh"),
        *(AGENTCTL, "exec", "sh", "-c", "touch work; echo $((6*7))x; sleep 30"),
    ) as terminal:
        terminal.expect("42x")
        if how == "closing":
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), terminal.master)
        elif how == "kill":
            kernel.kill("sh")
        else:
            terminal.process.send_signal(getattr(signal, how))
        assert terminal.process.wait(20) == (1 if how == "kill" else 130)
    assert kernel.apply("sh", permitted=True) == ["work"]


@needs_program("curl")
def test_what_is_named_is_passed_in_and_a_refusal_is_shown(serve, home, tmp_path_factory):
    api, site, other = serve(tls=True), serve(), serve()
    site.routes["/"] = lambda request: request.reply(b"site\n")
    api.routes["/"] = lambda request: request.reply(request.headers["token"].encode())
    shared = tmp_path_factory.mktemp("shared")
    (shared / "set").write_text("exposed\n")
    script = f"""
        echo $WANTED$UNWANTED; cat {shared}/set; touch {shared}/new 2>/dev/null || echo read-only
        curl -s {site.url} {other.url} -o - -o /dev/null; curl -s -H "Token: $TOKEN" {api.url}
    """
    options = ["--env", "WANTED", "--expose", shared, "--allow-net", site.url]
    done = sh(
        script, *options, "--secret", f"TOKEN={api.url}", WANTED="a", UNWANTED="b", TOKEN=VALUE
    )
    assert done.stdout.startswith("a\nexposed\nread-only\nsite\nlibos_secret_TOKEN_")
    assert (api.seen[0].headers["token"], other.connections) == (VALUE, [])
    assert f"libos refused net {other.url}/" in done.stderr
    assert VALUE.encode() not in stores.stored(home)


@needs_program("curl")
def test_there_is_no_network_but_a_forwarded_port(serve):
    other = serve()
    with socket.create_server(("127.0.0.1", 0)) as database:

        def greet():
            with database.accept()[0] as client:
                client.sendall(b"ready\n")

        threading.Thread(target=greet, daemon=True).start()
        port = database.getsockname()[1]
        script = f"cat </dev/tcp/127.0.0.1/{port}; curl -s {other.url}"
        assert agentctl("exec", "bash", "-c", script, status=7).stdout == ""
        assert (
            agentctl("exec", "--forward", port, "bash", "-c", script, status=7).stdout == "ready\n"
        )
    assert not other.connections


@needs_program("curl")
def test_a_deferred_request_is_answered_from_another_terminal(serve, kernel, folder):
    server = serve()
    (folder / "ask.yaml").write_text("default: permit\nrules: [{id: a, effect: defer, op: net}]")
    options = ["--policy", "ask.yaml", "--allow-net", server.url]
    with Terminal(AGENTCTL, "exec", *options, "curl", "-s", f"{server.url}/wanted") as terminal:
        terminal.expect("In another terminal")
        assert not server.seen
        kernel.approve(until(kernel.approvals)[0].id)
        assert terminal.status() == 0
    assert [each.path for each in server.seen] == ["/wanted"]


def test_deferred_changes_are_approved_in_place_once_the_command_has_ended(folder):
    (folder / "ask.yaml").write_text(
        "default: permit\nrules: [{id: a, effect: defer, op: fs.write}]"
    )
    with Terminal(AGENTCTL, "exec", "--policy", "ask.yaml", "--apply", "touch", "new") as terminal:
        terminal.reply("[yes/no", "y\n")
        assert terminal.status() == 0
    assert (folder / "new").exists()


def test_a_command_image_gets_its_goal_grants_and_terminal(folder):
    (folder / "agent.yaml").write_text(
        "name: coder\n"
        "command: [sh, -c, 'test -t 0 && read -p Name: who && echo $0 $who $NO_COLOR >out/note']\n"
        "grants: [{op: fs.read}, {op: fs.write, target: out/**}]\n"
        "env: [NO_COLOR]\n"
    )
    (folder / "out").mkdir()
    with Terminal(AGENTCTL, "run", "agent.yaml", "greet", "--apply") as terminal:
        terminal.reply("Name:", "you\n")
        assert terminal.status() == 0
    assert (folder / "out/note").read_text() == "greet you 1\n"
    assert data("replay", "coder")["state"] == "done"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--timeout soon --limit cpu=1", "--timeout: 'soon'"),
        ("--limit memory=lots", "--limit: 'lots'"),
        ("--allow-net ://", "--allow-net: "),
        ("--secret TOKEN", "NAME=HOST"),
        ("--env A=b", "--env: must be the name"),
        ("--forward 19283", "--forward: 19283"),
        ("--expose /proc", "can't be exposed"),
        ("--runtime runsc", "--runtime: "),
    ],
)
def test_a_wrong_option_is_named_and_starts_nothing(kernel, options, said):
    assert said in agentctl("exec", *options.split(), "true", status=2).stderr
    assert not kernel.ps(all=True)


@pytest.mark.parametrize("state", ["missing", "forbidden"])
def test_with_no_working_sandbox_nothing_runs_and_the_fix_is_given(folder, tmp_path_factory, state):
    path = tmp_path_factory.mktemp("bin")
    if state == "forbidden":
        complaint = "bwrap: setting up uid map: Permission denied"
        (path / "bwrap").write_text(f"#!/bin/sh\necho {complaint} >&2; exit 1")
        (path / "bwrap").chmod(0o755)
    fix = "namespaces" if state == "forbidden" else "bubblewrap"
    said = agentctl("exec", "/bin/sh", "-c", f": > {folder}/ran", status=1, PATH=str(path)).stderr
    assert "Nothing ran" in said and fix in said.partition("Nothing ran")[2].partition(". ")[2]
    assert os.listdir(folder) == []
    report = data("doctor", PATH=str(path))
    (check,) = [each for each in report["checks"] if each["name"] == "bubblewrap"]
    assert (report["ok"], check["ok"], fix in check["detail"]) == (True, None, True)


@pytest.mark.parametrize(
    "script",
    [
        "head -c 3M /dev/urandom > big; $0 exec true; echo $?; rm big",
        "$0 exec sh -c 'head -c 8M /dev/urandom > big'; echo $?",
        "$0 exec sh -c 'head -c 2M /dev/urandom > big'; echo $?",
    ],
    ids=["snapshot", "command", "changes"],
)
@pytest.mark.sqlite
def test_a_full_disk_is_named_and_harms_nothing(folder, home, script):
    (folder / "mine").write_text("precious")
    home.mkdir()
    small = ["--dev-bind", "/", "/", "--size", str(6 << 20), "--perms", "0700", "--tmpfs", home]
    script = (
        f"head -c 3M /dev/zero > {home}/other; {script}; "
        f"rm {home}/other; $0 exec cat mine && $0 audit verify >&2"
    )
    command = [shutil.which("bwrap"), *small, "sh", "-c", script, AGENTCTL]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment()
    )
    assert (done.returncode, done.stdout) == (0, "1\nprecious"), done.stderr
    assert "disk is full" in done.stderr
    assert ("changes were not kept" in done.stderr) == ("exec sh" in script)
    assert os.listdir(folder) == ["mine"]


def test_the_manuals_examples_run(folder):
    text = (Path(__file__).parents[2] / "docs/containers.md").read_text()
    examples = dict(re.findall(r"```(\w+)\n(.*?)```", text, re.S))
    path = f"{os.path.dirname(AGENTCTL)}:{os.defpath}"
    subprocess.run(["sh", "-ec", examples["sh"]], env=environment(PATH=path), check=True)
    assert (folder / "notes.txt").read_text() == "draft\n"
    (folder / "agent.yaml").write_text(examples["yaml"])
    agentctl("run", "agent.yaml", "build it", "--apply")
    assert (folder / "out/goal.txt").read_text() == "build it\n"
    exec(examples["python"], defined := {})
    assert defined["ran"].stdout == "3\n"


def test_in_a_subfolder_it_says_how_to_show_the_repository(folder, monkeypatch):
    (folder / ".git").mkdir()
    (folder / "a/b").mkdir(parents=True)
    monkeypatch.chdir(folder / "a/b")
    assert "Add `--workspace ../..`" in sh("test ! -e ../../.git").stderr
    assert sh("pwd", "--workspace", "../..").stdout == f"{folder}/a/b\n"
