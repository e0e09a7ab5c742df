import pytest

from libos.sandbox.python import Guest


def no_calls(name, args):
    raise AssertionError(f"unexpected system call {name}")


@pytest.fixture
def guest():
    def make(source, syscall=no_calls, **options):
        return Guest(source, syscall, **{"seed": b"seed", "now_ms": 1_700_000_000_000, **options})

    return make


@pytest.fixture
def run(guest):
    return lambda *args, **options: guest(*args, **options).run()


@pytest.fixture
def printed(run):
    """What a run that has to succeed printed."""

    def output(*args, **options):
        result = run(*args, **options)
        assert result.error is None
        assert result.ok
        return result.stdout

    return output
