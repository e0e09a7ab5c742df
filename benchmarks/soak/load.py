"""The soak's operations. Each checks its result, and leaves nothing more running than it found."""

import itertools
import json
import shutil
import subprocess
from collections import deque
from pathlib import Path

import libos
from benchmarks.runtimes.client import Client, make_token
from benchmarks.runtimes.served import agentctl, until
from benchmarks.timing import expect

POLICY = """
default: permit
rules:
  - {id: large, effect: defer, op: tool, target: pay, args: {amount: {gt: 100}}}
  - {id: closed, effect: deny, op: tool, target: pay, args: {to: {eq: closed}}}
"""
IMAGE = """
program: programs.py:{}
tools: ['programs.py:pay']
policy: policy.yaml
grants:
  - {{op: [tool, spawn, send, code, exec], target: '*'}}
  - {{op: [fs.read, fs.write], target: '**'}}
  - {{op: model, target: 'openai:scripted'}}
"""
PROGRAMS = ("worker", "parent", "listener", "spender", "talker", "coder", "commander")
SLEEPERS = 8  # each waits for as many rounds, which is long enough to be evicted
SANDBOXED = ("code", "command")


class Load:
    def __init__(self, folder, kernel, port):
        self._folder, self._kernel, self._numbers = folder, kernel, itertools.count()
        (folder / "files").mkdir(parents=True)
        (folder / "files/notes.txt").write_text("Pay what is due.\n")
        (folder / "policy.yaml").write_text(POLICY)
        shutil.copy(Path(__file__).with_name("programs.py"), folder)
        for name in PROGRAMS:
            (folder / f"{name}.yaml").write_text(IMAGE.format(name))
        with libos.Kernel(folder / "policy.yaml", kernel.home) as issuer:
            grants = [{"op": "tool", "target": "pay"}]
            agent = make_token(issuer, "agent", "agent", "executor", grants=grants)
            admin = make_token(issuer, "admin", "admin", all_tenants=True)
        self._agent, self._admin = Client(port, agent), Client(port, admin)
        self._admin.log_in()
        self._sleepers = deque(self._start("listener")[0] for _ in range(SLEEPERS))
        self.operations = {
            "run": self.run,
            "spawn and mail": self.spawn,
            "wake": self.wake,
            "approval": self.approve,
            "kill": self.kill,
            "model": self.model,
            "code": self.code,
            "command": self.command,
            "permits, one session": self.permits,
            "permits, new session": self.session,
            "hook": self.hook,
            "console": self.console,
            "metrics": self.metrics,
        }

    def hang_up(self):
        self._agent.close()
        self._admin.close()

    def _start(self, program):
        goal, files = f"n{next(self._numbers)}", self._folder / "files"
        image = self._folder / f"{program}.yaml"
        return self._kernel.start(image, goal, workspace=files, detach=True), goal

    def _await(self, pid, condition):
        def look():
            report = self._kernel.show(pid)
            expect(f"the error of {report.name}", report.error, None)
            return condition(report) and report

        return until(look, every=0.005)

    def _finish(self, pid, wanted):
        expect("the result", self._await(pid, lambda it: it.state == "done").result, wanted)

    def run(self):
        pid, goal = self._start("worker")
        self._finish(pid, f"paid 5 to {goal}")
        self._latest = pid, goal

    def spawn(self):
        pid, goal = self._start("parent")
        self._finish(pid, [goal] * 3)

    def wake(self):
        self._sleepers.append(self._start("listener")[0])
        self._kernel.send(pid := self._sleepers.popleft(), "go")
        self._finish(pid, "go")

    def approve(self):
        pid, goal = self._start("spender")
        self._await(pid, lambda it: it.requests)
        [request] = self._admin.api("requests")
        self._admin.api(f"requests/{request['id']}", {"answer": "approve"})
        self._finish(pid, f"paid 500 to {goal}")

    def kill(self):
        pid, _ = self._start("listener")
        self._await(pid, lambda it: it.steps)
        killed = self._admin.api(f"processes/{pid}", {"order": "kill"})
        expect("the state", killed["state"], "killed")

    def model(self):
        self._finish(self._start("talker")[0], "ok")

    def code(self):
        pid, goal = self._start("coder")
        self._finish(pid, f"{goal}\n")

    def command(self):
        pid, goal = self._start("commander")
        self._finish(pid, f"{goal}\n")

    def permits(self, session="default"):
        for amount in (1, 2):
            action = libos.Action("tool", "pay", {"to": "acct7", "amount": amount})
            self._agent.carry_out(action, "paid", session=session)
        refused = {"op": "tool", "target": "pay", "args": {"to": "closed", "amount": 1}}
        decision = self._agent.api("actions", refused | {"session": session})
        expect("the verdict", decision["verdict"], "deny")

    def session(self):
        """Every other one is abandoned."""
        self.permits(name := f"s{(number := next(self._numbers))}")
        if number.bit_count() % 2:
            self._agent.api(f"sessions/{name}", method="DELETE")

    def hook(self):
        files, number = self._folder / "files", next(self._numbers)
        event = {"session_id": f"s{number // 100}", "cwd": str(files), "tool_use_id": f"t{number}"}
        event |= {"tool_name": "Read", "tool_input": {"file_path": str(files / "notes.txt")}}
        policy = self._folder / "policy.yaml"
        command = agentctl(self._kernel.home, "hook", "claude", "--policy", policy)
        command["env"] |= {
            "CLAUDE_PROJECT_DIR": files,
            "CLAUDE_CONFIG_DIR": self._folder / "claude",
        }
        for more in ({"hook_event_name": "PreToolUse"}, {"hook_event_name": "PostToolUse"}):
            reply = subprocess.check_output(**command, input=json.dumps(event | more).encode())
            expect("a denial", b"deny" in reply, False)

    def console(self):
        pid, goal = self._latest
        for path, text in {
            "processes": pid,
            f"processes/{pid}": f"paid 5 to {goal}",
            f"processes/{pid}/steps/1": "What led to it",
            f"processes/{pid}/about": goal,
            f"search?text={goal}": pid,
            "inbox": "Nothing waits",
        }.items():
            expect(f"{text} in {path}", text in self._admin.page(path), True)

    def metrics(self):
        expect("a total", "libos_records_total" in self._admin.fetch("/v1/metrics"), True)
