"""The adapters' pages and examples, run as they are written."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2
import pytest

import libos
from tests.adapters.pages import follow
from tests.scripted_model import Say
from tests.test_docs import blocks

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
NAMES = ["langchain", "openai-agents", "pydantic-ai"]


def payment(amount):
    return [Say(calls=[("pay", {"to": "acct7", "amount": amount})]), "Done."]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.yaml").write_text(blocks("docs/adapters.md", "yaml")[0])


def test_the_common_page(model):
    model.script += payment(5) * 2
    names = {"__name__": __name__}
    for example in blocks("docs/adapters.md", "python"):
        exec(example, names)
    assert len(model.requests) == 4  # none for the replay
    assert libos.Kernel().show(libos.Kernel().ps()[0].pid).context == {"tenant": "acme"}


@pytest.mark.parametrize("name", NAMES)
def test_a_frameworks_page_and_example(name, model, tmp_path, monkeypatch, capsys):
    follow(name, model, tmp_path, monkeypatch, capsys)


@pytest.fixture
def workers(model):
    """Two web workers, each at an address of its own, so that a test can choose."""
    with ExitStack() as stack:
        urls = []
        for _ in range(2):
            listening = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            command = [sys.executable, "-m", "uvicorn", "bot:app", "--fd", str(listening.fileno())]
            command += ["--app-dir", ROOT / "examples/support", "--log-level", "warning"]
            worker = stack.enter_context(subprocess.Popen(command, pass_fds=[listening.fileno()]))
            stack.callback(worker.kill)
            urls.append(f"http://127.0.0.1:{listening.getsockname()[1]}/chat/ann")
        yield stack.enter_context(httpx2.Client(timeout=120, trust_env=False)), urls


def test_the_support_bots_large_refunds_wait_for_a_manager(workers, model, governing):
    def refund(order, amount):
        return Say(calls=[("refund", {"order": order, "amount": amount})])

    (web, urls), ledger = workers, Path("refunds.txt")
    model.script += [refund("bob/1", 5), refund("ann/17", 20), "A little."]
    assert web.post(urls[0], content="Refund 20.").json()["reply"] == "A little."
    assert "another customer's" in model.results()[0]

    model.script += [refund("ann/17", 230), "The rest."]
    assert web.post(urls[1], content="And the rest.").status_code == 202
    assert web.get(urls[0]).status_code == 202
    assert web.post(urls[0], content="Hello?").status_code == 409
    assert ledger.read_text() == "'ann/17' 20\n"

    agentctl = [sys.executable, "-m", "libos.cli"]
    [request] = json.loads(subprocess.check_output([*agentctl, "approvals", "--json"]))
    subprocess.run([*agentctl, "approve", request["id"]], check=True)
    with ThreadPoolExecutor() as pool:
        answers = [answer.json() for answer in pool.map(web.get, urls * 2)]
    assert {answer["reply"] for answer in answers} == {"The rest."}
    assert len({answer["worker"] for answer in answers}) == 2
    assert ledger.read_text() == "'ann/17' 20\n'ann/17' 230\n"
    assert [session.name for session in governing.ps(all=True)] == ["support:ann"]
    governing.verify()
