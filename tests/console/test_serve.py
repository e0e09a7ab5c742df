"""The real `agentctl serve`, with the page's commands, the Node executor and the spec."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.cli.shell import AGENTCTL, agentctl, data, environment
from tests.needs import needs_program
from tests.stores import stored
from tests.test_docs import ROOT, blocks, shell

pytestmark = pytest.mark.slow


def serve(*command):
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment())


@needs_program("node")
@needs_program("curl")
def test_the_page(tmp_path, home):
    shutil.copytree(ROOT / "examples/api", tmp_path, dirs_exist_ok=True)
    with serve(AGENTCTL, "serve", "--port", "0") as server:
        try:
            url, port = re.search(r"http://127.0.0.1:(\d+)", server.stderr.readline()).group(0, 1)
            script = "".join([f"LIBOS_URL={url}\n", *blocks("docs/api.md", "sh"), "echo $AGENT"])
            printed = shell(script, tmp_path)
            assert "in use" in agentctl("serve", "--port", port, status=2).stderr
        finally:
            server.send_signal(signal.SIGTERM)
        assert "Traceback" not in server.stderr.read()
    assert server.returncode == 0
    assert "paid 250 to acct7" in printed
    secret = printed.split("_")[-1].strip().encode()
    assert len(secret) == 64
    assert secret not in stored(home)
    agentctl("token", "revoke", "bank")
    assert [each["state"] for each in data("token", "list")] == ["live", "revoked", "live"]


def test_without_the_extra_it_still_schedules():
    code = "import sys; sys.modules['uvicorn'] = None; import libos.cli; libos.cli.main()"
    with serve(sys.executable, "-c", code, "serve", "--port", "0") as server:
        lines = server.stderr.readline(), server.stderr.readline()
        server.kill()
    assert "libos[server]" in lines[0] and "Serving the store" in lines[1]


@needs_program("node")
def test_the_executor_refuses_offline_and_pays_once(client, kernel, url, tmp_path):
    agent, bank = client("agent"), client("executor")
    (tmp_path / "keys.json").write_text(json.dumps(keys := bank("keys")))
    awkward = {"\U0001f600": [1e-7, 0.1, 1.0, None], "\ufb33": "\u2028\x7f\n", "10": {}, "9": True}
    action = {"op": "tool", "target": "pay", "args": {"to": "é", "amount": 5, **awkward}}
    permit = agent("actions", action)["permit"]

    def execute(permit, action, **server):
        command = ["node", ROOT / "examples/api/executor.mjs", "keys.json", permit]
        variables = {"PATH": os.environ["PATH"], "LIBOS_TOKEN": bank.token, **server}
        ran = subprocess.run(
            [*command, json.dumps(action)], cwd=tmp_path, env=variables, capture_output=True
        )
        return (ran.stdout + ran.stderr).decode()

    assert "another action" in execute(permit, action | {"args": {"to": "é", "amount": 6}})
    forged = f"{permit.rpartition('.')[0]}.{agent.pay()['permit'].rpartition('.')[2]}"
    assert "signature is wrong" in execute(forged, action)
    assert execute(permit, action, LIBOS_URL=url) == "paid 5 to é\n"
    assert "no permit to redeem" in execute(permit, action, LIBOS_URL=url)
    assert len((tmp_path / "ledger.jsonl").read_text().splitlines()) == 1
    heads = base64.b64decode(kernel.key().split("+", 2)[2])[1:]
    assert len(heads) == 32 and base64.urlsafe_b64decode(keys["keys"][0]["x"] + "=") != heads


@pytest.mark.parametrize("roles", [("agent", "executor"), ("admin",)], ids="+".join)
def test_the_server_keeps_to_its_spec(client, url, roles, tmp_path):
    agent, who = client("agent"), client(*roles)
    agent.pay(), agent.pay(500)
    mine = "^/v1/(actions|sessions)"
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    checks += ",response_schema_conformance,negative_data_rejection,ignored_auth"
    ran = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{url}/v1/openapi.json"),
            *("--header", f"Authorization: Bearer {who.token}", "--checks", checks),
            *("--seed", "1", "--max-examples", "10", "--phases", "coverage,fuzzing"),
            *("--generation-database", "none", "--no-shrink"),
            *("--include-path-regex" if "agent" in roles else "--exclude-path-regex", mine),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert int(re.search(r"(\d+) generated", ran.stdout)[1]) > 50
