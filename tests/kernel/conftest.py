import textwrap
import time

import pytest

import libos

BIG = "rules:\n  - {id: big, effect: defer, op: tool, target: pay, args: {amount: {gt: 100}}}\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def write(folder):
    def write(name, text):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    return write


@pytest.fixture
def open_kernel(home):
    """Each kernel has a connection and an owner's lock of its own, as another terminal would."""
    kernels = []

    def open_kernel(*args, **kwargs):
        kernels.append(libos.Kernel(*args, **kwargs))
        return kernels[-1]

    yield open_kernel
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def kernel(open_kernel):
    return open_kernel()


@pytest.fixture
def careful(open_kernel, write):
    """Defers payments over 100."""
    return open_kernel(write("policy.yaml", "default: permit\n" + BIG))


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(to: str, amount: int) -> str:
        paid.append((to, amount))
        return f"paid {amount}"

    return pay


@pytest.fixture
def image(write):
    """An image whose program has this body. Its tool `pay` appends to ledger.txt."""

    def image(body, extra="", tools=""):
        write(
            "bank.py",
            "import os, time, libos\n"
            "def pay(to: str, amount: int) -> str:\n"
            "    with open('ledger.txt', 'a') as ledger:\n"
            "        ledger.write(f'{to} {amount}\\n')\n"
            "    return f'paid {amount}'\n" + textwrap.dedent(tools),
        )
        indented = textwrap.indent(textwrap.dedent(body), "    ")
        write("agent.py", f"import asyncio, libos\nasync def main(proc, goal):\n{indented}\n")
        lines = textwrap.dedent(tools).splitlines()
        names = [line.split("def ")[1].split("(")[0] for line in lines if "def " in line[:10]]
        listed = ", ".join(f"bank.py:{name}" for name in ["pay", *names])
        return write("agent.yaml", f"program: agent.py:main\ntools: [{listed}]\n{extra}")

    return image


@pytest.fixture
def ledger(folder):
    path = folder / "ledger.txt"
    return lambda: path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def until():
    def until(condition):
        deadline = time.monotonic() + 30
        while not (value := condition()):
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.005)
        return value

    return until


@pytest.fixture
def child(write):
    """The image `worker`, whose program has this body."""

    def child(body, extra=""):
        indented = textwrap.indent(textwrap.dedent(body), "    ")
        write("worker.py", f"import asyncio, libos\nasync def main(proc, goal):\n{indented}\n")
        return write("worker.yaml", f"program: worker.py:main\n{extra}")

    return child


@pytest.fixture
def clock():
    class Clock:
        now = time.time()

        def __call__(self):
            return self.now

    return Clock()


@pytest.fixture
def under(open_kernel, write, clock):
    """A kernel on `clock`, whose policy permits all but what this text says."""
    return lambda text: open_kernel(
        write("policy.yaml", "default: permit\n" + textwrap.dedent(text)), clock=clock
    )


@pytest.fixture
def attempt():
    """The verdict on a call of a process that was attached with `on_defer="raise"`."""

    def attempt(proc, tool, /, **args):
        try:
            proc.call_sync(tool, **args) if isinstance(tool, str) else proc.sync(tool)
        except libos.Deferred:
            return "defer"
        except libos.Denied:
            return "deny"
        return "permit"

    return attempt
