import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test sees the user's store, policy or model keys."""
    for name in list(os.environ):
        if name.startswith(("LIBOS_", "OPENAI_", "ANTHROPIC_")):
            monkeypatch.delenv(name)
    path = tmp_path_factory.mktemp("store") / "libos"
    monkeypatch.setenv("LIBOS_HOME", str(path))
    return path
