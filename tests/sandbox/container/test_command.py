import os
import stat
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from libos.errors import BadInput, SandboxError
from libos.limits import MIB
from libos.memory.removal import remove
from libos.mounts import Mount
from libos.sandbox.container import probe, remedy
from libos.sandbox.container.spec import Limits, Sandbox
from tests.needs import needs_bubblewrap, needs_podman
from tests.sandbox.container.hosts import eventually

pytestmark = needs_bubblewrap


def test_stop_from_another_thread(command, project):
    running = command("touch up; sleep 30")
    with ThreadPoolExecutor() as pool:
        ended = pool.submit(running.run)
        assert eventually((project / "up").exists)
        running.stop()
    assert (ended.result().limit, ended.result().exit_code) == ("stopped", 137)


def test_stopped_beforehand_it_never_runs(command, project):
    stopped = command("touch ran")
    stopped.stop()
    assert stopped.run().limit == "stopped"
    assert not (project / "ran").exists()


@pytest.mark.slow
def test_waiting_for_a_person_stops_the_timer(command):
    def slow(connection):
        with waiting.paused():
            with waiting.paused():
                time.sleep(0.1)
            time.sleep(1.2)
        connection.sendall(b"yes")

    script = "cat </dev/tcp/127.0.0.1/80; sleep 30"
    waiting = command(script, listeners={80: slow}, limits=Limits(seconds=1))
    ended = waiting.run()
    assert (ended.stdout, ended.limit) == (b"yes", "time")


def test_each_stream_is_scrubbed_before_it_is_shown_or_kept(command, capfd):
    class Whole:
        held = b""

        def feed(self, data):
            self.held += data
            return b""

        def flush(self):
            return self.held.replace(b"secret", b"***")

    script = "printf sec; printf secret >&2; sleep 0.05; printf ret!"
    assert command(script, scrub=Whole, inherit=True).run()[1:3] == (b"***!", b"***")
    assert capfd.readouterr() == ("***!", "***")


@pytest.mark.slow
def test_many_at_once_leak_no_descriptor_or_thread(command):
    def run(number):
        return command(f"echo {number}", listeners={80: print} if number % 8 == 0 else {}).run()

    run(0)
    before = len(os.listdir("/proc/self/fd")), threading.active_count()
    with ThreadPoolExecutor(8) as pool:
        assert [int(ended.stdout) for ended in pool.map(run, range(32))] == list(range(32))
    assert len(os.listdir("/proc/self/fd")) <= before[0]
    assert threading.active_count() <= before[1]


@pytest.mark.parametrize(
    ("script", "code"),
    [("kill 0", 143), ("kill -9 $$", 137), ("echo bwrap: execvp x >&2; exit 1", 1)],
)
def test_a_command_cannot_pass_for_a_broken_sandbox(command, script, code):
    ended = command(script).run()
    assert (ended.exit_code, ended.limit) == (code, None)


def test_files_that_were_there_do_not_count_as_written(command, project):
    (project / "old").write_bytes(bytes(4 * MIB))
    time.sleep(0.02)
    assert command("cat old >/dev/null", limits=Limits(disk=MIB)).run().limit is None


@pytest.mark.slow
def test_a_very_deep_tmp_can_be_removed(command, tmp_path):
    script = "cd /tmp; p=$(printf 'd/%.0s' {1..1100}); mkdir -p $p; cd $p; mkdir -p $p"
    assert command(script).run().exit_code == 0
    remove(tmp_path)
    assert not tmp_path.exists()


def test_an_overlay_takes_the_changes_and_keeps_the_store_hidden(command, project, tmp_path):
    if not probe.overlay_works(Sandbox(), tmp_path):
        pytest.skip("this host has no unprivileged overlay")
    assert list(tmp_path.iterdir()) == [project]
    upper, work, top = (tmp_path / name for name in ("upper", "work", "top"))
    for folder in (upper, work, top, project / "store", project / "cache"):
        folder.mkdir()
    for path in (project / "a", project / "store/key", project / "cache/key", top / "a"):
        path.write_text(path.parent.name)
    os.mknod(top / "cache", stat.S_IFCHR, 0)
    ended = command(
        "cat a store/key cache/key; rm a",
        mounts=[Mount(project, upper, True, (top, project), work)],
        masked=[project / "store", project / "cache"],
    ).run()
    assert ended.stdout == b"top"
    assert [(path.name, path.is_char_device()) for path in upper.iterdir()] == [("a", True)]


@pytest.mark.slow
def test_asyncio_wakes_for_a_worker_thread(command, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=":")
    source = "import asyncio, time; asyncio.run(asyncio.to_thread(time.sleep, 0.3)); print('woke')"
    assert command(f'python -c "{source}"').run().stdout == b"woke\n"


@pytest.mark.parametrize(
    "fields",
    [{"env": {"A": "x\0--bind"}}, {"env": {"A=B": ""}}, {"listeners": {0: print}}],
)
def test_bad_input_is_refused(command, fields):
    with pytest.raises(BadInput):
        command("true", **fields)


@pytest.mark.parametrize("path", ["/", "/proc", "/no/such/path"])
def test_what_cannot_be_exposed(command, project, path):
    with pytest.raises(BadInput, match="can't be exposed"):
        command("true", expose=[project / path]).run()


def test_a_missing_sandbox_gives_the_fix(command, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match=r"(?i)(install|-S|add) bubblewrap"):
        command("true").run()
    with pytest.raises(SandboxError, match="podman or Docker"):
        probe.check(Sandbox("debian"))


def test_a_forbidden_sandbox_gives_the_fix(monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    monkeypatch.setattr(remedy, "SETTINGS", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match=r"setting up uid map.*AppArmor"):
        probe.check(Sandbox())


def test_check_describes_bubblewrap():
    assert probe.check(Sandbox()).startswith("bubblewrap ")


@needs_podman
@pytest.mark.slow
def test_check_starts_an_image_and_never_pulls_one(users, images):
    sandbox = images(users(None))
    assert probe.check(sandbox) == f"podman, image {sandbox.image}, runtime runc"
    with pytest.raises(SandboxError, match="podman pull localhost/absent"):
        probe.check(Sandbox("localhost/absent", "runc"))
    with pytest.raises(SandboxError, match="no-such-runtime"):
        probe.check(Sandbox(sandbox.image, "no-such-runtime"))
