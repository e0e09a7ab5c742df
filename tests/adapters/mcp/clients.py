"""A client that speaks raw JSON-RPC to a real gateway, and the servers to put behind it."""

import fcntl
import json
import os
import platform
import queue
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import libos

HERE = Path(__file__).parent
AGENTCTL = str(Path(sys.executable).with_name("agentctl"))
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "t", "version": "1"},
}
STATELESS = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}
ARCH = {"x86_64": "x64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
NODE = f"node-{'bin-' * (sys.platform == 'darwin' and ARCH == 'arm64')}{sys.platform}-{ARCH}"
NPM = [
    "@modelcontextprotocol/server-filesystem@2026.8.31",
    "@modelcontextprotocol/server-everything@2026.8.31",
    "@modelcontextprotocol/conformance@0.2.0-alpha.12",
    f"{NODE}@22.24.0",
]
PYPI = ["mcp-server-git==2026.10.19", "mcp-server-fetch==2026.10.24", "mcp==2.4.1"]


@cache
def installed():
    """The folder of the reference servers and the conformance suite."""
    folder = HERE.parents[2] / ".venv-mcp"
    folder.mkdir(exist_ok=True)
    with (folder / "installed").open("a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        if (folder / "installed").read_text() != str(NPM + PYPI):
            quiet = "--silent --no-save --no-package-lock --ignore-scripts --no-audit --no-fund"
            uv, python = [sys.executable, "-m", "uv", "-q"], folder / "python"
            for command in (
                ["npm", "install", *quiet.split(), "--prefix", folder, *NPM],
                [*uv, "venv", "--allow-existing", "--python", sys.executable, python],
                [*uv, "pip", "install", "--compile-bytecode", "--python", python, *PYPI],
            ):
                subprocess.run(command, check=True)
            stamp.truncate(0)
            stamp.write(str(NPM + PYPI))
    return folder


def reference(name):
    modules = installed() / "node_modules"
    if name in ("git", "fetch"):
        return [str(installed() / f"python/bin/mcp-server-{name}")]
    program = name if name == "conformance" else f"mcp-server-{name}"
    return [str(modules / NODE / "bin/node"), str(modules / ".bin" / program)]


class Scripted:
    def __init__(self, folder, tools=()):
        self.folder = folder
        folder.mkdir()
        self.offer(*tools)
        self.words = [sys.executable, "-S", str(HERE / "scripted.py"), str(folder)]

    def offer(self, *tools):
        (self.folder / "tools.json").write_text(json.dumps(tools))

    def heard(self, method):
        path = self.folder / "heard"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [each for each in map(json.loads, lines) if each.get("method") == method]

    def calls(self):
        return [each["params"]["name"] for each in self.heard("tools/call")]


class Client:
    def __init__(self, process):
        self.process, self.others = process, []
        self._inbox, self._id = queue.Queue(), 100
        self.reader = threading.Thread(target=lambda: [*map(self._inbox.put, process.stdout)])
        self.reader.start()

    def write(self, raw):
        self.process.stdin.write(raw + b"\n")
        self.process.stdin.flush()

    def send(self, **message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode())

    def start(self, method, **params):
        self._id += 1
        self.send(id=self._id, method=method, params=params)
        return self._id

    def wait(self, fits):
        """For a response, by its id, or for a message of the server's, by its method."""
        unseen = [*self.others]
        while True:
            if not unseen:
                self.others.append(json.loads(self._inbox.get(timeout=30)))
            message = unseen.pop(0) if unseen else self.others[-1]
            if message.get("method", message.get("id")) == fits:
                self.others.remove(message)
                return message

    def ask(self, method, **params):
        return self.wait(self.start(method, **params))

    def call(self, tool, /, **args):
        return self.ask("tools/call", name=tool, arguments=args)

    def tools(self):
        return {tool["name"]: tool for tool in self.ask("tools/list")["result"]["tools"]}


@contextmanager
def gateway(folder, *words, greet=True):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([AGENTCTL, "mcp", *map(str, words)], cwd=folder, **pipes) as process:
        client = Client(process)
        try:
            if greet:
                client.greeting = client.ask("initialize", **HELLO)["result"]
                client.send(method="notifications/initialized")
            yield client
        finally:
            process.terminate()
            client.reader.join()
    assert process.returncode in (0, -9)


@contextmanager
def listening(folder, *words):
    """Gives the address, with the token in it."""
    command = [AGENTCTL, "mcp", "--listen", "0", *map(str, words)]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(line.split()[-1] for line in process.stderr if line.startswith("Listening"))
        finally:
            process.terminate()
            said = process.stderr.read()
    assert (process.returncode, "Traceback" in said) == (0, False), said


def official(folder, *words, **options):
    from mcp import Client, StdioServerParameters

    args = ["mcp", *map(str, words)]
    server = StdioServerParameters(command=AGENTCTL, args=args, cwd=folder, env={**os.environ})
    return Client(server, **options)


def text(response):
    return "\n".join(block["text"] for block in response["result"]["content"])


def policy(folder, *rules, default="permit"):
    rules = [{"id": f"r{at}", "op": "tool", **rule} for at, rule in enumerate(rules)]
    (folder / "policy.yaml").write_text(json.dumps({"default": default, "rules": rules}))
    return "--policy", folder / "policy.yaml"


def until(found):
    deadline = time.monotonic() + 20
    while not (value := found()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def requests():
    with libos.Kernel() as kernel:
        return kernel.approvals()


def steps(name="mcp"):
    with libos.Kernel() as kernel:
        pids = [each.pid for each in kernel.ps(all=True) if each.name == name]
        return [step for pid in pids for step in kernel.log(pid)]


def agentctl(*words, cwd=None):
    return subprocess.run(
        [AGENTCTL, *map(str, words)], cwd=cwd, input="", capture_output=True, text=True
    )


def require_signatures(file, folder, monkeypatch):
    """Under a system policy that also denies `wipe`. Signs the file, and gives how to again."""

    def sign():
        assert agentctl("policy", "sign", file, "--key", folder / "key").returncode == 0

    key = agentctl("policy", "keygen", folder / "key").stdout.strip()
    sign()
    rules = [{"id": "wipe", "effect": "deny", "op": "tool", "target": "wipe"}]
    system = {"default": "permit", "signers": [key], "rules": rules}
    (folder / "system.yaml").write_text(json.dumps(system))
    monkeypatch.setenv("LIBOS_SYSTEM_POLICY", str(folder / "system.yaml"))
    return sign
