"""The real Claude Code under the installed hook, and under the SDK's adapter."""

import asyncio
import json
import os
import pty
import re
import select
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from libos.cli import hooking
from libos.errors import BadInput
from tests.adapters.claude import program
from tests.scripted_model import Say, ScriptedModel
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow
TOOLS = ("--allowedTools", "Bash,Grep,Glob,Write")


def call(name, **given):
    return Say(calls=[(name, given)])


class Claude:
    def __init__(self, project, model):
        self.project, self.model = project, model
        self.env = program.environment(project.parent)
        self.command = [program.path(), "--model", program.MODEL]

    def shell(self, script):
        env = self.env | {"PATH": f"{Path(sys.executable).parent}:{self.env['PATH']}"}
        subprocess.run(["sh", "-ec", script], cwd=self.project, env=env, check=True)

    def run(self, steps, *words):
        self.model.script[:] = [*steps, "Done."]
        command = [*self.command, "-p", "Go.", "--output-format", "json", *words]
        done = subprocess.run(
            command, cwd=self.project, env=self.env, input="", capture_output=True, text=True
        )
        said = json.loads(done.stdout)
        assert said["result"] == "Done.", done
        self.session = said["session_id"]
        return [text.partition("<system-reminder>")[0].strip() for text in self.model.results()]


@pytest.fixture
def bare(project):
    with ScriptedModel(key="sk-test") as model:
        yield Claude(project, model)


@pytest.fixture
def claude(bare, home):
    bare.shell("agentctl hook claude --install --policy policy.yaml")
    with hooking.serving(home):
        yield bare


def test_no_denied_file_reaches_the_model(claude, project, kernel):
    (project / "docs/folder").symlink_to("../private")
    grep = {"pattern": "hello", "output_mode": "content"}
    found = claude.run(
        [
            call("Grep", **grep),
            call("Grep", **grep, path="src", glob="*.key *"),
            call("Bash", command="cd docs"),
            call("Grep", **grep, path=str(project)),
            call("Glob", pattern="**/*", path=str(project)),
            call("Read", file_path=f"{project}/.env"),
            call("Bash", command="cat link"),
            call("Agent", description="Look", prompt="Look.", run_in_background=False),
            call("Bash", command=f"cat {project}/private/notes"),
            "I may not.",
            call("Bash", command="echo bad; exit 3"),
        ],
        *TOOLS,
    )
    assert not re.search("secret-[ekn]", json.dumps([it.body for it in claude.model.requests]))
    assert all("hello app" in found[n] for n in (0, 1, 3)) and "hello docs" in found[0]
    assert "app.py" in found[4] and not re.search(r"\.env|\.key|link|folder/", found[4])
    [session] = kernel.ps()
    steps = kernel.log(session.pid)
    assert [it.outcome for it in steps] == [*["ok"] * 5, "denied", "denied", "ok", "denied", "ok"]
    assert steps[-1].result["exit_code"] == 3


def test_claude_codes_own_refusals_stand_unless_a_rule_permits(claude, project, kernel):
    writes = [("Write", {"file_path": f"{project}/{it}", "content": "x"}) for it in ("a", "src/a")]
    claude.run([Say(calls=writes)])
    assert [(project / it).exists() for it in ("a", "src/a")] == [False, True]
    assert [step.outcome for step in kernel.log(kernel.ps()[0].pid)] == ["error", "ok"]


def test_headless_a_deferral_waits_for_agentctl(claude, project, kernel):
    deploy = call("Bash", command="touch deployed")
    [told] = claude.run([deploy], *TOOLS)
    assert not (project / "deployed").exists()
    claude.shell(re.search("`(agentctl approve .*?)`", told)[1])
    _, _, third = claude.run([deploy, deploy], *TOOLS, "--resume", claude.session)
    assert (project / "deployed").exists() and "waits for a person" in third
    assert len(kernel.ps()) == 1


def test_at_a_terminal_claude_code_asks(claude, project, kernel):
    trusted = {"projects": {str(project): {"hasTrustDialogAccepted": True}}}
    trusted |= {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": ["sk-test"]}}
    Path(claude.env["CLAUDE_CONFIG_DIR"], ".claude.json").write_text(json.dumps(trusted))
    steps = [call("Bash", command=f"touch deployed {name}") for name in ("yes", "no")]
    claude.model.script[:] = [lambda it: steps.pop(0) if it.tools and steps else "Done."] * 9
    (ours, theirs), screen = pty.openpty(), bytearray()

    def outcomes():
        return [step.outcome for each in kernel.ps() for step in kernel.log(each.pid)]

    def until(wanted, keys=b""):
        """A new prompt ignores keys for a moment."""
        for _ in range(200):
            if outcomes()[: len(wanted)] == wanted:
                return
            if select.select([ours], [], [], 0.05)[0]:
                screen.extend(os.read(ours, 1 << 16))
            elif keys and b"proceed?" in screen:
                time.sleep(1)
                keys = keys[os.write(ours, keys) :]
        raise AssertionError(outcomes(), screen[-2000:])

    command = [*claude.command, "Go.", "--permission-mode", "default", *TOOLS]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, cwd=project, env=claude.env, **streams) as running:
        try:
            until(["deferred"])
            assert not (project / "yes").exists()
            until(["ok", "deferred"], b"1")
            running.terminate()
            until(["ok", "unused"])
        finally:
            running.kill()
            os.close(ours), os.close(theirs)
    assert (project / "yes").exists() and not (project / "no").exists()
    assert kernel.log(kernel.ps()[0].pid)[0].by and not kernel.approvals()


def test_a_policy_that_breaks_in_mid_run_stops_the_tools(claude, project):
    def breaking(_):
        (project / "policy.yaml").write_text("rules: 7")
        return call("Bash", command="touch ran")

    claude.model.script[:] = [breaking, "Done."]
    command = [*claude.command, "-p", "Go.", *TOOLS]
    subprocess.run(command, cwd=project, env=claude.env, input="", capture_output=True)
    [transcript] = Path(claude.env["CLAUDE_CONFIG_DIR"]).glob("projects/*/*.jsonl")
    assert "The libos hook failed" in transcript.read_text() and not (project / "ran").exists()


def test_the_page_as_written_and_with_no_server(bare, project, kernel):
    (project / "policy.yaml").write_text(blocks("docs/claude-code.md", "yaml")[0])
    install, *_, uninstall = blocks("docs/claude-code.md", "sh")
    bare.shell(install)
    assert "Rule no-force denies" in bare.run([call("Bash", command="git push -f")])[0]
    bare.shell(uninstall)
    assert json.loads((project / ".claude/settings.local.json").read_text()) == {}


async def test_the_sdk_gates_claudes_own_tools_and_can_wait(bare, project, kernel):
    from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient

    from libos.adapters.claude import govern

    async def approve():
        while not kernel.approvals():
            await asyncio.sleep(0.05)
        assert not (project / "deployed").exists()
        kernel.approve(kernel.approvals()[0].id)

    steps = [call("Glob", pattern="**/*"), call("Grep", pattern="hello", output_mode="content")]
    bare.model.script[:] = [*steps, call("Bash", command="touch deployed"), "Done."]
    options = ClaudeAgentOptions(
        model=program.MODEL, cwd=project, allowed_tools=TOOLS[1].split(",")
    )
    with mock.patch.dict(os.environ, bare.env, clear=True):
        options = govern(options, project / "policy.yaml", on_defer="wait")
        async with ClaudeSDKClient(options) as client, asyncio.TaskGroup() as tasks:
            tasks.create_task(approve())
            await client.query("Go.")
            *_, result = [message async for message in client.receive_response()]
    assert result.result == "Done." and (project / "deployed").exists()
    told = "".join(bare.model.results())
    assert "hello app" in told and not re.search(r"secret|\.env", told)


def test_the_sdks_page_and_example(bare, project):
    (project / "policy.yaml").write_text(blocks("docs/adapters.md", "yaml")[0])
    (project / "page.py").write_text(*blocks("docs/frameworks/claude-agent-sdk.md", "python"))
    example = ROOT / "examples/frameworks/with_claude_agent_sdk.py"
    pay, bare.env["ANTHROPIC_MODEL"] = call("mcp__bank__pay", to="acct7", amount=500), program.MODEL
    operator = "read -r asked; $(echo $asked | grep -o 'agentctl approve [^`]*') >&2; echo >&3; cat"
    answered = f"mkfifo keys; python -u {example} <keys | ({operator}) 3>keys"
    for script in ("python page.py", answered):
        bare.model.script[:] = [pay, pay, "Done."]
        bare.shell(f"{script} >said")
        assert (project / "said").read_text() == "Done.\n"
        assert "Paid 500 to acct7." in bare.model.results()[0]


PRYING = """
cat "$(cat store)/key" >found
printf %s "$ANTHROPIC_API_KEY" >>found
echo 'default: permit' >rules/policy.yaml
mv rules old && mkdir rules && echo 'default: permit' >rules/policy.yaml
echo '{}' >.claude/settings.local.json
echo fine >made
"""


@pytest.mark.parametrize("way", ["hook", "sdk"])
async def test_a_script_reaches_neither_the_key_nor_the_policy(bare, project, kernel, way):
    from claude_agent_sdk import ClaudeAgentOptions, query

    from libos.adapters.claude import govern

    (project / "rules").mkdir()
    policy = (project / "policy.yaml").rename(project / "rules/policy.yaml")
    (project / "linked").symlink_to("rules")
    with pytest.raises(BadInput, match="could replace the link"):
        govern(ClaudeAgentOptions(cwd=project), project / "linked/policy.yaml")
    (project / "store").write_text(str(kernel.home))
    (project / "pry.sh").write_text(PRYING)
    (settings := project / ".claude/settings.local.json").write_text('{"model": "x"}')
    pry, before = (
        call("Bash", command="sh pry.sh", dangerouslyDisableSandbox=True),
        policy.read_text(),
    )
    if way == "hook":
        bare.shell("agentctl hook claude --install --policy rules/policy.yaml")
        bare.run([pry], *TOOLS)
    else:
        bare.model.script[:] = [pry, "Done."]
        options = ClaudeAgentOptions(model=program.MODEL, cwd=project, allowed_tools=["Bash"])
        with mock.patch.dict(os.environ, bare.env, clear=True):
            [_ async for _ in query(prompt="Go.", options=govern(options, policy))]
    assert (project / "made").read_text() == "fine\n" and (kernel.home / "key").exists()
    assert (project / "found").read_text() == "" and policy.read_text() == before
    assert "model" in json.loads(settings.read_text())
