import hashlib
import shutil
import subprocess
import sys
import time

import pytest

from libos.errors import SandboxError
from libos.sandbox import build, machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="moves the cache by XDG_CACHE_HOME")

BUILD = [sys.executable, "-c", "from libos.sandbox import build; print(build.ensure_built())"]


@pytest.fixture
def built():
    return build.ensure_built()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "libos"


def test_looking_creates_nothing(cache):
    assert build.cache_folder() == cache
    assert not build.is_built()
    assert not cache.exists()


def test_importing_the_sandbox_does_not_import_wasmtime():
    script = "import sys, libos.sandbox.build, libos.sandbox.python; print(list(sys.modules))"
    assert "wasmtime" not in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_a_cache_that_others_can_write_is_refused(cache):
    cache.mkdir()
    cache.chmod(0o777)
    with pytest.raises(SandboxError, match="Other users can write"):
        build.ensure_built()


def test_a_cache_that_cannot_be_made_names_the_fix(cache):
    cache.write_text("in the way")
    with pytest.raises(SandboxError, match="XDG_CACHE_HOME"):
        build.ensure_built()


def test_a_failed_step_is_reported_and_leaves_nothing(cache, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(SandboxError, match="snapshot step"):
        build.ensure_built()
    assert [path.name for path in cache.iterdir()] == ["build.lock"]


@pytest.mark.slow
def test_a_build_that_will_not_load_names_the_fix(built, cache):
    cache.mkdir(mode=0o700)
    name = built.name.replace(build.digest_of(built), hashlib.sha256(b"foreign").hexdigest())
    (cache / name).write_bytes(b"foreign")
    with pytest.raises(SandboxError, match="delete it"):
        machine.Machine()


@pytest.mark.slow
def test_a_damaged_build_is_replaced_once_despite_a_kill_and_a_race(built, cache):
    cache.mkdir(mode=0o755)
    damaged = shutil.copy(built, cache)
    assert build.is_built()
    with open(damaged, "r+b") as file:
        file.seek(10**6)
        file.write(b"damage")
    assert not build.is_built()

    with subprocess.Popen(BUILD, stderr=subprocess.DEVNULL) as killed:
        while not (cache / "scratch").exists() and killed.poll() is None:
            time.sleep(0.01)
        killed.kill()
    racers = [
        subprocess.Popen(BUILD, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for _ in range(3)
    ]
    paths, messages = zip(*(racer.communicate() for racer in racers), strict=True)

    assert set(paths) == {f"{build.ensure_built()}\n"}
    assert "".join(messages) == "Building the Python sandbox (once; under a minute)...\n"
    assert set(cache.iterdir()) == {build.ensure_built(), cache / "build.lock"}
    assert cache.stat().st_mode & 0o777 == 0o700
