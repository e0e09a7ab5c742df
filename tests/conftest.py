import os

import pytest
from hypothesis import settings

from tests.quiet import QUIET

os.environ.update(QUIET)  # before any framework is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help="Keep every store in PostgreSQL.")


@pytest.fixture(scope="session")
def postgres():
    """A server for tests that never stop it."""
    from tests.postgres import Server

    with Server(fsync=False) as server:
        yield server


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch, request):
    """No test sees the user's store, policy or model keys."""
    for name in list(os.environ):
        if name.startswith(("LIBOS_", "OPENAI_", "ANTHROPIC_")) and name not in QUIET:
            monkeypatch.delenv(name)
    path = tmp_path_factory.mktemp("store") / "libos"
    monkeypatch.setenv("LIBOS_HOME", str(path))
    if request.config.getoption("--postgres"):
        if request.node.get_closest_marker("sqlite"):
            pytest.skip("it is about SQLite's own files")
        url = request.getfixturevalue("postgres").url(os.urandom(6).hex())
        monkeypatch.setenv("LIBOS_DATABASE_URL", url)
    return path
