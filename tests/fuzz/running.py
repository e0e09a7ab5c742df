"""What the fuzzer and the suite share.

A target is a module with `SEEDS`, `mutate(data, dice)`, and either `check(data)` or a context
manager `checking(folder)` that gives one. A check raises if a property fails.
"""

import importlib
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

TARGETS = (
    *("globs", "urls", "commands", "stretches", "documents"),
    *("notes", "bundles", "requests", "responses", "gateway"),
)
_DOORS = (
    *("socket.socket.connect", "socket.socket.connect_ex", "socket.socket.sendto"),
    *("socket.getaddrinfo", "subprocess.Popen.__init__", "os.system", "os.posix_spawn", "os.fork"),
)


def load(name):
    return importlib.import_module(f"tests.fuzz.{name}")


@contextmanager
def prepared(target, folder):
    """Its check, while nothing can connect, look up a name or start a program."""
    tried = []

    def shut(*args, **_):
        tried.append(args)
        raise PermissionError("nothing leaves a fuzzer")

    def sealed(data):
        found = check(data)
        assert not tried, tried  # even if the error was caught
        return found

    with ExitStack() as stack:
        for door in _DOORS:
            stack.enter_context(patch(door, shut))
        check = getattr(target, "check", None) or stack.enter_context(target.checking(folder))
        yield sealed
