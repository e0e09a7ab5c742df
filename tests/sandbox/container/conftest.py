import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from libos.mounts import Mount
from libos.sandbox.container.command import Command
from libos.sandbox.container.spec import Sandbox, Spec
from tests.needs import needs_bubblewrap, needs_podman, needs_user
from tests.sandbox.container import hosts

ORDINARY = "libos-test"
BACKENDS = {"bubblewrap": [needs_bubblewrap], "podman": [needs_podman, pytest.mark.slow]}
USERS = {None: [], ORDINARY: [needs_user(ORDINARY)]} if os.getuid() == 0 else {None: []}


@pytest.fixture(scope="session")
def public():
    """A folder that every user can enter, as pytest's own can't be."""
    folder = Path(tempfile.mkdtemp(prefix="libos-test-")).resolve()
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def users(public):
    made = {}
    yield lambda name: made.get(name) or made.setdefault(name, hosts.User(public, name))
    for pause in public.glob("home/run/libpod/tmp/pause.pid"):  # rootless podman leaves it running
        os.kill(int(pause.read_text()), signal.SIGKILL)


@pytest.fixture(scope="session")
def images(public, users):
    name, importers = f"localhost/libos-test:{os.getpid()}", []

    def image(user):
        if user not in importers:
            user.podman("import", "--quiet", hosts.image_archive(public), name)
            importers.append(user)
        return Sandbox(name, "runc")

    yield image
    for user in importers:
        user.podman("rmi", name)


@pytest.fixture(
    params=[
        pytest.param((backend, user), id=f"{backend}-{user or 'self'}", marks=needs + more)
        for backend, needs in BACKENDS.items()
        for user, more in USERS.items()
    ]
)
def host(request, public, users, images):
    backend, name = request.param
    user = users(name)
    sandbox = images(user) if backend == "podman" else Sandbox()
    return hosts.Host(user, sandbox, Path(tempfile.mkdtemp(dir=public)))


@pytest.fixture(scope="session")
def attempt(public):
    subprocess.run(["gcc", "-o", public / "attempt", hosts.HERE / "attempt.c"], check=True)
    return public / "attempt"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def command(project, tmp_path):
    """Make a command that runs in this process, under bubblewrap."""

    def make(script, **fields):
        fields = {"mounts": [Mount(project, project, True)], "cwd": project, **fields}
        scratch = Path(tempfile.mkdtemp(dir=tmp_path))
        return Command(Spec(argv=["bash", "-c", script], scratch=scratch, **fields))

    return make
