"""agentctl's commands, the API's routes and the console's pages, on a small store and a large."""

import subprocess
from contextlib import ExitStack
from functools import partial

import libos
from benchmarks.runtimes.client import Client, make_token
from benchmarks.runtimes.served import agentctl, served
from benchmarks.runtimes.stocked import LARGE, SMALL, stock
from benchmarks.table import within
from benchmarks.timing import expect, race, timed

# Each has some text that its answer must contain. A name in braces stands for that run's pid.
COMMANDS = {
    "ps": "asker",
    "ps --all": "newest",
    "top": "Requests for a person",
    "show newest": "done",
    "log newest": "acct47",
    "log long --limit 50": "acct49",
    "log large": "report",
    "approvals": "2000000",
    "approve {request}": "Approved",
    "search acct7 --limit 20": "acct7",
    "explain newest 8": "Grants",
    "replay newest --policy policy.yaml": "No verdict would change",
    "fork newest --at 8": "",
    "run agent.yaml --workspace empty": "hello",
    "policy eval policy.yaml --op tool --target pay": "permit",
    "audit prove newest 8": "index",
    "audit export newest -o bundle": "Wrote",
    "audit export oldest -o bundle": "Wrote",
    "export metrics": "libos_calls_total",
}
ROUTES = {
    "requests": "2000000",
    "processes": "oldest",
    "processes/{long}/steps": "acct49",
    "processes/{large}/steps": "line 49",
    "metrics": "libos_calls_total",
}
PAGES = {
    "processes": "newest",
    "inbox": "asker",
    "processes/{long}": "acct7",
    "processes/{long}/about": "Grants",
    "processes/{newest}/steps/8": "What led to it",
    "processes/{large}": "line 0",
    "processes/{large}/steps/1": "line 0",
    "search?text=acct7": "paid",
}
PAYMENT = libos.Action("tool", "pay", {"to": "acct7", "amount": 1})


def run(folder):
    with ExitStack() as stack:
        places = {size: Place(stack, folder / f"{size.processes}", size) for size in (LARGE, SMALL)}
        for name, (method, *arguments), rounds in operations():
            sides = {
                f"{name}, {size.processes:,} runs": partial(method, place, *arguments)
                for size, place in places.items()
            }
            yield within(f"{name}, large store", *race(sides, rounds).values(), "small store")


def operations():
    for words, text in COMMANDS.items():
        yield f"`agentctl {words}`", (Place.command, words, text), 3
    yield "`POST /v1/actions`", (Place.permit,), 21
    yield "`POST /v1/requests/ID`", (Place.approve,), 3
    for path, text in ROUTES.items():
        yield f"`GET /v1/{path}`", (Place.fetch, f"/v1/{path}", text), 5
    for path, text in PAGES.items():
        yield f"Console page `{path}`", (Place.fetch, f"/console/{path}", text), 5


class Place:
    """A store, its server and its clients."""

    def __init__(self, stack, folder, size):
        self._folder, home, policy = folder, folder / "store", folder / "policy.yaml"
        if not folder.exists():
            (folder / "empty").mkdir(parents=True)
            (folder / "agent.py").write_text("async def main(proc, goal):\n    return 'hello'\n")
            (folder / "agent.yaml").write_text("program: agent.py:main\n")
            stock(home, policy, size)
        self._kernel, server = stack.enter_context(served(home))
        named = {it.name: it.pid for it in reversed(self._kernel.ps(all=True))}
        self._pids = {name: named[name] for name in ("oldest", "long", "large", "newest")}
        self._requests = [it.id for it in self._kernel.approvals()]
        with libos.Kernel(policy, home) as issuer:
            agent = make_token(issuer, "agent", "agent", grants=[{"op": "tool", "target": "pay"}])
            admin = make_token(issuer, "admin", "admin", all_tenants=True)
        self._agent, self._admin = Client(server.port, agent), Client(server.port, admin)
        self._admin.log_in()

    def command(self, words, text):
        """A fork has its source's name, so runs go by their pids."""
        words = words.format(request=self._requests.pop()) if "{" in words else words
        given = agentctl(self._kernel.home, *(self._pids.get(it, it) for it in words.split()))
        given |= {"cwd": self._folder, "stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        seconds, said = timed(partial(subprocess.check_output, **given))
        expect(f"{text} in what `{words}` prints", text.encode() in said, True)
        return seconds

    def fetch(self, path, text):
        self._admin.close()  # the server drops one that has been idle
        seconds, said = timed(self._admin.fetch, path.format(**self._pids))
        expect(f"{text} in {path}", text in said, True)
        return seconds

    def permit(self):
        self._agent.close()
        return timed(self._agent.permit, PAYMENT)[0]

    def approve(self):
        self._admin.close()
        path = f"requests/{self._requests.pop()}"
        seconds, said = timed(self._admin.api, path, {"answer": "approve"})
        expect("the answer", said, {"open": False})
        return seconds
