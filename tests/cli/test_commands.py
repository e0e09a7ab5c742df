import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.shell import AGENTCTL, agentctl, data, environment, strict_json

slow = pytest.mark.slow
WRITER = """
    await proc.call("pay", to="a", amount=5)
    await proc.fs.write("notes.md", "new\\n")
    await proc.fs.write("build/out", "made\\n")
    return "written"
"""


@pytest.fixture
def written(agent):
    """The pid of a finished process that changed one tracked file and one ignored file."""
    Path("notes.md").write_text("old\n")
    Path(".gitignore").write_text("build/\n")
    return data("run", agent(WRITER))["pid"]


@pytest.fixture
def idle(kernel):
    def ping():
        return "pong"

    with kernel.attach("idle", tools=[ping], session=True) as proc:
        proc.call_sync("ping")
    return proc.pid


@pytest.mark.slow
def test_a_run_is_listed_logged_replayed_and_forked(written, ledger):
    calls = [*map(strict_json, agentctl("log", written, "--json").stdout.splitlines())]
    assert [(c["step"], c["op"], c["target"], c["verdict"], c["rules"]) for c in calls] == [
        (1, "tool", "pay", "permit", []),
        (2, "fs.write", "notes.md", "permit", []),
        (3, "fs.write", "build/out", "permit", []),
    ]
    assert data("replay", written)["result"] == "written"
    fork = agentctl("fork", written, "--at", "1").stdout.strip()
    assert [(p["pid"], p["name"], p["state"], p["parent"]) for p in data("ps", "--all")] == [
        (written, "payer", "done", None),
        (fork, "payer", "paused", written),
    ]
    assert ledger() == [5]


@pytest.mark.slow
def test_changes_reach_the_folder_only_on_apply(written):
    assert "--- a/notes.md\n+++ b/notes.md\n@@ -1 +1 @@\n-old\n+new\n" in (
        agentctl("diff", written).stdout
    )
    assert Path("notes.md").read_text() == "old\n"
    assert data("apply", written) == {
        "pid": written,
        "applied": ["notes.md"],
        "ignored": ["build/out"],
        "left_out": [],
    }
    assert Path("notes.md").read_text() == "new\n"
    agentctl("apply", written, "--ignored")
    assert Path("build/out").read_text() == "made\n"


@slow
def test_a_conflict_writes_nothing_and_changes_can_be_discarded(written):
    Path("notes.md").write_text("mine\n")
    assert data("apply", written, status=1)["kind"] == "Conflict"
    assert Path("notes.md").read_text() == "mine\n"
    assert [(c["path"], c["kind"], c["ignored"]) for c in data("diff", written)] == [
        ("build/out", "added", True),
        ("notes.md", "modified", False),
    ]
    assert data("discard", written) == {"pid": written}
    assert data("diff", written) == []


@slow
def test_run_applies_to_a_named_workspace_only_if_it_ends_well(agent):
    Path("work").mkdir()
    image = agent("""
        await proc.fs.write("a", goal)
        if goal == "race":
            pathlib.Path("work/a").write_text("mine")
        assert goal != "fail"
    """)
    run = ("run", image, "--workspace", "work", "--apply")
    assert "agentctl diff" in agentctl(*run, "fail", status=1).stderr
    assert os.listdir("work") == []
    assert data(*run, "fine")["applied"] == ["a"]
    assert Path("work/a").read_text() == "fine"
    assert data(*run, "race", status=1)["conflicts"] == ["a"]
    assert Path("work/a").read_text() == "mine"


@slow
def test_a_changed_program_diverges_and_another_policy_is_compared(written, agent):
    Path("other.yaml").write_text(
        "default: permit\nrules: [{id: no, effect: deny, op: tool, target: pay}]"
    )
    [change] = data("replay", written, "--policy", "other.yaml")["changed"]
    assert (change["step"], change["was"], change["now"]) == (1, "permit", "deny")
    agent(WRITER.replace("amount=5", "amount=6"))
    assert data("replay", written, status=1)["kind"] == "Diverged"
    fork = data("fork", written)["pid"]
    assert "diverged" in agentctl("resume", fork, status=1).stderr


@slow
def test_a_fork_rehearses_unless_it_is_live(written, ledger):
    agentctl("resume", data("fork", written, "--at", "0")["pid"], status=3)
    assert ledger() == [5]
    agentctl("resume", data("fork", written, "--at", "0", "--live")["pid"])
    assert ledger() == [5, 5]


@pytest.mark.slow
def test_grants_are_given_shown_and_revoked(idle, kernel):
    limits = ("--args", '{"n": {"le": 5}}', "--uses", "2", "--expires", "1h", "--budget", "calls=9")
    given = data("grant", idle, "--op", "tool", "--target", "pay", *limits)
    assert given == {"pid": idle, "grants": ["g2"], "budget": {"calls": 9}}
    assert kernel.show(idle).grants[1].spec == {
        "op": "tool",
        "target": "pay",
        "args": {"n": {"le": 5}},
        "uses": 2,
        "expires": "1h",
    }
    agentctl("revoke", idle, "g1", "g2")
    shown = agentctl("show", "idle").stdout
    assert shown.count("revoked") == 2
    assert "1 of 9 calls" in shown


@slow
def test_a_checkpoint_is_forked_from_and_a_budget_is_raised_alone(idle):
    assert data("checkpoint", idle, "here") == {"pid": idle, "checkpoint": "here"}
    assert data("fork", idle, "--at", "here")["steps"] == 1
    assert data("grant", idle, "--budget", "usd=1.5")["budget"] == {"usd": 1.5}


@slow
def test_a_narrow_table_keeps_ids_whole_and_a_row_on_a_line(idle):
    assert re.fullmatch(rf"PID .*\n{idle} .* idle\n", agentctl("ps", COLUMNS="10").stdout)
    assert re.fullmatch(r"STEP .*\n1 +permit +ok .* tool ping\n", agentctl("log", idle).stdout)


@pytest.mark.slow
def test_a_saved_key_and_head_verify_even_from_a_windows_editor(idle, kernel):
    key, head = agentctl("audit", "key").stdout, agentctl("audit", "head", LC_ALL="C").stdout
    assert (key, head) == (kernel.key() + "\n", kernel.head())
    for name, text in (("key", key), ("head", head)):
        Path(name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    verified = data("audit", "verify", "--key", "key", "--head", "head")
    assert (verified["ok"], verified["caveats"]) == (True, [])


@slow
def test_verify_says_what_it_cant_prove_and_refuses_a_wrong_head(idle, kernel):
    assert "truncation" in agentctl("audit", "verify").stdout
    Path("head").write_text(kernel.head().replace("\n", "\n1", 1))
    assert "does not verify" in agentctl("audit", "verify", "--head", "head", status=1).stderr


def test_policy_eval_exits_0_whatever_the_verdict(agent):
    agent("pass")
    action = ("--op", "tool", "--target", "pay", "--args", '{"to": "old", "amount": 1}')
    decision = data("policy", "eval", "policy.yaml", *action)
    assert (decision["verdict"], decision["rules"]) == ("deny", ["closed"])


@slow
def test_policy_eval_sees_the_context_and_the_time():
    when = "context.tenant == 'a' && now.getFullYear() > 2000"
    Path("p.yaml").write_text(f'rules: [{{id: r, effect: permit, op: ask, when: "{when}"}}]')
    assert data("policy", "check", "p.yaml")["rules"] == 1
    action = ("policy", "eval", "p.yaml", "--op", "ask", "--target", "user", "--context")
    assert agentctl(*action, "tenant=a").stdout == "permit (r)\n"
    assert agentctl(*action, "tenant=b").stdout.startswith("deny\n")


@slow
def test_reading_creates_no_store_and_json_goes_anywhere(home):
    assert strict_json(agentctl("--json", "ps").stdout) == []
    assert data("approvals") == []
    assert (
        "no store" in strict_json(agentctl("audit", "--json", "verify", status=2).stdout)["error"]
    )
    for name in ("show", "log", "diff", "wait", "replay"):
        agentctl(name, "abc", status=2)
    for name in ("key", "head"):
        agentctl("audit", name, status=2)
    assert not home.exists()


@slow
def test_doctor_runs_the_sandbox_and_builds_it_only_if_asked(home, folder):
    report = data("doctor", XDG_CACHE_HOME=str(folder / "cache"), HOME=str(folder))
    assert report["ok"]
    details = {check["name"]: check["detail"] for check in report["checks"]}
    assert details["sandbox"].startswith("not built")
    assert "built, and runs Python 3" in agentctl("doctor", "--build").stdout
    assert not home.exists()


@slow
@pytest.mark.sqlite
def test_doctor_gives_the_fix_for_an_exposed_store(idle, home):
    assert "signed over" in agentctl("doctor").stdout
    home.chmod(0o755)
    (home / "key").chmod(0o644)
    assert f"chmod -R go= {home}" in agentctl("doctor", status=1).stdout


@slow
def test_the_shell_completes_pids_and_request_ids(agent):
    report = data("run", agent("await proc.ask('?')"), status=3)
    for command, id in (("show", report["pid"]), ("approve", report["requests"][0]["id"])):
        words = {"COMP_WORDS": f"agentctl {command} {id[:2]}", "COMP_CWORD": "2"}
        assert agentctl(_AGENTCTL_COMPLETE="bash_complete", **words).stdout == f"plain,{id}\n"


@slow
def test_installed_completion_works_in_bash_and_is_added_once(tmp_path):
    (tmp_path / ".bashrc").write_text("kept=yes")
    for _ in range(2):
        agentctl("--install-completion", HOME=str(tmp_path), SHELL="/bin/bash")
    script = f""". ~/.bashrc; COMP_WORDS=(agentctl appro); COMP_CWORD=1
        _agentctl_completion {AGENTCTL}; echo $kept ${{COMPREPLY[@]}}"""
    said = subprocess.check_output(["bash", "-c", script], env=environment(HOME=str(tmp_path)))
    assert said == b"yes approvals approve\n"
    assert (tmp_path / ".bashrc").read_text().count("source") == 1
    assert "Set SHELL to one of" in agentctl("--show-completion", SHELL="sh", status=2).stderr


def test_help_loads_no_kernel_and_every_command_is_documented():
    command = [sys.executable, "-X", "importtime", "-m", "libos.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), check=True)
    assert not re.search(r"\| +(libos\.kernel|rich|structlog|asyncio|pydantic)$", done.stderr, re.M)
    names = re.findall(r"^  (\w+)  ", done.stdout.partition("Commands:")[2], re.M)
    reference = (Path(__file__).parents[2] / "docs/agentctl.md").read_text()
    assert "run" in names
    assert [name for name in names if not re.search(rf"[|,] `{name}\b", reference)] == []


@slow
def test_a_reader_that_has_gone_gets_no_traceback_and_fails_no_agent(agent, kernel):
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run([AGENTCTL, "run", agent(WRITER)], stdout=subprocess.PIPE, stderr=writer)
    assert (run.returncode, run.stdout) == (0, b"written\n")
    log = subprocess.run([AGENTCTL, "log", "payer"], stdout=writer, stderr=subprocess.PIPE)
    assert (log.returncode, log.stderr) == (141, b"")
    os.close(writer)
    subprocess.run(["sh", "-c", '"$0" run agent.yaml <&- >&- 2>&-', AGENTCTL], check=True)
    assert [each.state for each in kernel.ps(all=True)] == ["done", "done"]
