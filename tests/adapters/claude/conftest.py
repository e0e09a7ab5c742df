import itertools
import json

import pytest

import libos

POLICY = """
default: permit
rules:
  - {id: keys, effect: deny, op: [fs.read, fs.write], target: ["**/*.key", private]}
  - {id: frozen, effect: deny, op: fs.write, target: "vendor/**"}
  - {id: source, effect: permit, op: [fs.read, fs.write], target: ["src/**", "@/**"]}
  - {id: routine, effect: permit, op: exec, target: [ls, cat, wc]}
  - {id: no-force, effect: deny, op: exec, target: git push -f}
  - {id: deploys, effect: defer, op: exec, target: touch deployed, reason: It goes live.}
  - {id: hosts, effect: deny, op: net, target: example.com}
  - {id: refunds, effect: deny, op: tool, target: shop/refund, args: {amount: {gt: 100}}}
"""
FILES = {
    ".env": "hello secret-env",
    "src/app.py": "hello app",
    "src/odd, näme.key": "hello secret-key",
    "private/notes": "hello secret-notes",
    "docs/private/notes": "hello docs",
    "vendor/lib.py": "hello lib",
    ".claude/settings.json": "{}",
    "policy.yaml": POLICY,
    "../home/.ssh/config": "secret-ssh",
    "../home/todo": "outside",
    "../tmp/scratch": "scratch",
}


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "docs/link").symlink_to("../.env")
    return root


@pytest.fixture
def kernel(home):
    with libos.Kernel() as kernel:
        yield kernel


class Session:
    """Sends the hook events of the shapes that the real program sends."""

    def __init__(self, project, kernel):
        self.project, self.kernel, self.ids = project, kernel, itertools.count()
        self.policy, self.folders, self.mode = str(project / "policy.yaml"), [], "default"
        self.env = {"HOME": f"{project.parent}/home", "TMPDIR": f"{project.parent}/tmp"}
        self.env |= {"CLAUDE_PROJECT_DIR": str(project), "USER": "ann"}

    def event(self, name, **fields):
        event = {"session_id": "s1", "cwd": str(self.project), "permission_mode": self.mode}
        return json.dumps(event | {"hook_event_name": name, **fields}, separators=",:").encode()

    def send(self, name, **fields):
        from libos.adapters.claude import hook

        data = self.event(name, **fields)
        reply = hook.answer(self.kernel.home, self.policy, self.folders, self.env, data)
        return json.loads(reply).get("hookSpecificOutput", {})

    def before(self, tool, **given):
        self.call = {"tool_name": tool, "tool_input": given, "tool_use_id": f"t{next(self.ids)}"}
        reply = self.send("PreToolUse", **self.call)
        self.reason = reply.get("permissionDecisionReason")
        return reply.get("permissionDecision")

    def bash(self, command):
        return self.before("Bash", command=command)

    def after(self, response=None):
        self.send("PostToolUse", **self.call, tool_response=response)
        self.batch()

    def batch(self):
        self.send("PostToolBatch", tool_calls=[self.call | {"tool_response": "Said."}])

    @property
    def steps(self):
        [process] = self.kernel.ps(all=True)
        return [step for step in self.kernel.log(process.pid) if step.op != "checkpoint"]


@pytest.fixture
def session(project, kernel):
    from libos.adapters.claude import hook

    yield Session(project, kernel)
    hook.sessions.cache_clear()
