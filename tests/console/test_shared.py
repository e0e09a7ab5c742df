"""The console and the API of two servers, with a folder each, on one PostgreSQL store."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from libos.console import tokens
from tests.cli.shell import AGENTCTL, environment, until
from tests.console import scene
from tests.console.conftest import Client
from tests.console.test_pages import Visitor

pytestmark = pytest.mark.slow
AGENT = """
def send_mail(to: str) -> str:
    return f"Sent to {to}."

async def main(proc, goal):
    return await proc.call("send_mail", to=await proc.ask("To whom?"))
"""


def serve(stack, home):
    env, command = environment(LIBOS_HOME=str(home)), [AGENTCTL, "serve", "--port", "0"]
    server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, env=env))
    stack.callback(server.terminate)
    return server


def test_either_console_shows_and_answers_what_the_other_runs(
    postgres, home, tmp_path, monkeypatch
):
    monkeypatch.setenv("LIBOS_DATABASE_URL", postgres.url(os.urandom(6).hex()))
    with scene.open_kernel(tmp_path) as kernel, ExitStack() as stack:
        admin = tokens.create(kernel, "ann", ["admin"], 600_000)[1]
        grants = [{"op": "tool", "target": "pay"}]
        shop = tokens.create(kernel, "shop", ["agent", "executor"], 600_000, grants=grants)
        homes = [shutil.copytree(home, tmp_path / name) for name in ("east", "west")]
        servers = [serve(stack, each) for each in homes]
        urls = [re.search(r"http://\S+", it.stderr.readline().decode())[0] for it in servers]
        east, west = (Visitor(url).enter(token=admin) for url in urls)

        (tmp_path / "agent.py").write_text(AGENT)
        image = "program: agent.py:main\ntools: ['agent.py:send_mail']\ngrants: [{op: [ask, tool]}]"
        (tmp_path / "agent.yaml").write_text(image)
        pid = kernel.start(tmp_path / "agent.yaml", workspace=tmp_path / "work", detach=True)
        [question] = until(lambda: kernel.approvals(pid))
        assert "To whom?" in east(f"/inbox?pid={pid}&id={question.id}")
        reply = east.form(question) | {"answer": "reply", "text": "bob@example.com"}
        assert "Answered by ann" in west("/inbox", body=reply)
        assert "no longer waits" in east("/inbox", 409, reply)
        until(lambda: kernel.show(pid).state == "done")

        one, other = (Client(url, *shop) for url in urls)
        permit = one.pay(key="k")
        assert other.pay(key="k")["permit"] == permit["permit"]
        other.redeem(permit)
        one.redeem(permit, 409)

        edited = scene.edit(kernel, tmp_path)
        [edit] = kernel.approvals(edited)
        for console in (east, west):
            assert "+replicas: 20" in console(f"/inbox?pid={edited}&id={edit.id}")
            assert pid in console("/processes?state=done") and pid in console("/search?text=bob")
            assert "Sent to bob@example.com." in console(f"/processes/{pid}/about")
            assert "What led to it" in console(f"/processes/{pid}/steps/2")
            assert "would change" in console("/what-if", body={"policy": "default: deny"})
        assert "The log verifies" in west.verified()

        kernel.erase(pid, yes=True)
        for console in (east, west):
            for path in (f"/processes/{pid}", f"/processes/{pid}/about", "/search?op=tool"):
                assert "bob@example" not in console(path)
        kernel.kill(tokens.holder_of(kernel._journal(), admin).id)
        assert "revoked" in east("/processes", 401) and "revoked" in west("/processes", 401)
