"""One call of Claude Code's hook, from a new process to its exit, beside an idle interpreter."""

import itertools
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.table import Row, duration, times, within
from benchmarks.timing import expect, race, timed

AGENTCTL = Path(sys.executable).with_name("agentctl")
POLICY = """
rules:
  - {id: files, effect: permit, op: [fs.read, fs.write], target: "**"}
  - {id: routine, effect: permit, op: exec, target: [git status, wc]}
"""
IDLE = "`python -c pass`"


def run(folder):
    project, ids = folder / "project", itertools.count()
    project.mkdir()
    (project / "policy.yaml").write_text(POLICY)

    def environment(store):
        return {**os.environ, "LIBOS_HOME": str(folder / store), "CLAUDE_PROJECT_DIR": str(project)}

    def hook(store, event):
        command = [AGENTCTL, "hook", "claude", "--policy", "policy.yaml"]
        given = {"input": json.dumps(event).encode(), "env": environment(store), "cwd": project}
        seconds, reply = timed(partial(subprocess.check_output, command, **given))
        return seconds, json.loads(reply)

    def call(store, phase):
        event = {"session_id": "s", "cwd": str(project), "tool_use_id": f"t{next(ids)}"}
        event |= {"tool_name": "Bash", "tool_input": {"command": "git status | wc -l > count"}}
        before, reply = hook(store, event | {"hook_event_name": "PreToolUse"})
        expect("the decision", reply["hookSpecificOutput"]["permissionDecision"], "allow")
        event["tool_response"] = {"stdout": "", "stderr": ""}
        after, _ = hook(store, event | {"hook_event_name": "PostToolUse"})
        return before if phase == "before" else after

    def idle():
        return timed(subprocess.check_output, [sys.executable, "-c", "pass"])[0]

    sides = {phase: partial(call, "served", phase) for phase in ("before", "after")}
    command = [AGENTCTL, "serve", "--port", "0"]
    with subprocess.Popen(command, env=environment("served"), stderr=subprocess.PIPE) as server:
        try:
            expect("a server", any(b"Serving the store" in line for line in server.stderr), True)
            served = race({**sides, IDLE: idle}, rounds=60)
        finally:
            server.terminate()
    for phase in sides:
        yield within(f"Hook {phase} a command, served", served[phase], served[IDLE], IDLE, 4)
    alone = race({"alone": partial(call, "alone", "before"), IDLE: idle}, rounds=5)
    seconds, floor = alone.values()
    peer = f"{duration(floor)} ({IDLE})"
    yield Row("Hook before a command, no server", duration(seconds), peer, times(seconds / floor))
