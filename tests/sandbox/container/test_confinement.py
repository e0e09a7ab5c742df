"""What holds on every back end, for root and for an ordinary user."""

import errno
import glob
import os
import socket
import subprocess

import pytest

from libos.errors import SandboxError
from libos.mounts import Mount
from libos.sandbox.container.spec import Limits
from tests.needs import needs_program
from tests.sandbox.container.hosts import eventually, processes_with


def test_a_command_has_its_streams_status_and_folder(host):
    ended = host.run("cat; pwd >where; echo oops >&2; exit 125", stdin=b"\0in" * 100_000)
    assert ended[:5] == (125, b"\0in" * 100_000, b"oops\n", None, None)
    assert ended.backend == ("podman" if host.sandbox.image else "bubblewrap")
    assert (host.copy / "where").read_text() == f"{host.project}\n"
    assert (host.copy / "where").stat().st_uid == host.user.entry.pw_uid
    assert not host.project.exists()


def test_a_missing_program_is_exit_127(host):
    ended = host.run(["no-such-program"])
    assert (ended.exit_code, ended.limit) == (127, None)
    assert b"no-such-program" in ended.stderr


def test_a_sandbox_that_cannot_start_is_not_the_commands_failure(host):
    with pytest.raises(SandboxError, match="Nothing ran"):
        host.run("true", mounts=[Mount(host.project, host.folder / "absent", True)])


def test_it_sees_only_what_it_was_given(host):
    for name in ("store/key", "beside", "shown/open", "shown/cache/code", "shown/token"):
        (host.folder / name).parent.mkdir(exist_ok=True)
        (host.folder / name).write_text(f"<{name}>")
    (host.folder / "alias").symlink_to("shown")
    shown = host.folder / "shown"
    ended = host.run(
        f"grep -rhs '<' {host.folder} {host.folder}/alias/ /run/ca.pem; ls /etc/shadow ~/.ssh;"
        f"for f in {shown}/open {shown}/cache/x /run/ca.pem /bin/x /x /etc/x"
        "; do (echo x >$f) && echo wrote $f; done; test -w /proc/sys/kernel/core_pattern && echo w;"
        "touch ~/mine /tmp/mine && echo private",
        expose=[host.folder / "alias", host.folder / "store"],
        masked=[host.folder / "store", shown / "cache", host.folder / "alias/token"],
        files={"/run/ca.pem": b"<ca>"},
    )
    assert set(ended.stdout.splitlines()) == {b"<shown/open>", b"<ca>", b"private"}
    assert not os.path.exists(f"{host.user.env['HOME']}/mine")


def test_a_masked_folder_inside_a_mount_is_hidden(host):
    (host.copy / "state").mkdir()
    (host.copy / "state/key").write_text("marker")
    ended = host.run("grep -r marker .; touch state/x", masked=[host.copy / "state"])
    assert (ended.stdout, ended.exit_code) == (b"", 1)


def test_it_has_no_privilege_over_the_kernel_or_devices(host):
    ended = host.run(
        "grep -E '^(Cap(Eff|Prm|Bnd)|NoNewPrivs|Seccomp):' /proc/self/status;"
        "for f in slabinfo vmallocinfo kpageflags timer_list; do head -c8 /proc/$f; done;"
        "ls /proc/self/fd/ >fds; cat /proc/self/mountinfo >mounts"
    )
    assert [int(word, 16) for word in ended.stdout.split()[1::2]] == [0, 0, 0, 1, 2]
    assert len(ended.stdout.splitlines()) == 5
    assert (host.copy / "fds").read_text().split() == ["0", "1", "2", "3"]
    mounts = [line.split() for line in (host.copy / "mounts").read_text().splitlines()]
    if host.user.entry.pw_uid == 0:  # who owns the host's /dev/null, and could chmod it
        assert all(words[5].startswith("ro") for words in mounts if words[4] == "/dev/null")


@needs_program("gcc")
def test_dangerous_system_calls_are_refused(host, attempt):
    lines = host.run([str(attempt)], expose=[attempt]).stdout.decode().splitlines()
    errors = {name: int(number) for name, number in map(str.split, lines)}
    others = {"clone3": errno.ENOSYS, "io_uring": errno.ENOSYS, "vsock": errno.EAFNOSUPPORT}
    assert errors == dict.fromkeys(errors, errno.EPERM) | others | {"socketpair": 0, "inet": 0}
    assert len(errors) == 15


def test_the_environment_is_clean_and_stays_out_of_the_process_list(host, monkeypatch):
    monkeypatch.setitem(host.user.env, "LEAK", "leaked")
    monkeypatch.setitem(host.user.env, "https_proxy", "leaked")
    value = f"it's\n$x {os.urandom(8).hex()}"
    process = host.start(
        'env; echo -n "$TOKEN" >seen; until [ -e go ]; do sleep 0.02; done', env={"TOKEN": value}
    )
    assert eventually((host.copy / "seen").exists)
    listed = processes_with(value[-16:])
    (host.copy / "go").touch()
    assert b"leaked" not in host.result(process).stdout
    assert (host.copy / "seen").read_text() == value
    assert not listed


def test_listeners_are_the_only_way_out(host):
    with socket.create_server(("127.0.0.1", 0)) as outside:
        outside.setblocking(False)
        ended = host.run(
            "for to in 127.0.0.1/80 localhost/5432; do exec 3<>/dev/tcp/$to; echo me >&3; cat <&3;"
            f"done; echo >/dev/tcp/127.0.0.1/{outside.getsockname()[1]}",
            ports=[80, 5432],
        )
        with pytest.raises(BlockingIOError):
            outside.accept()
    assert ended.stdout.startswith(b"80 greets me\n5432 greets me\n")
    assert b"refused" in ended.stderr


def test_a_socket_in_an_exposed_folder_is_hidden(host):
    (host.folder / "shown").mkdir()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{host.folder}/shown/s")
        ended = host.run(f"test -S {host.folder}/shown/s", expose=[host.folder / "shown"])
    assert ended.exit_code == 1


def test_nothing_outlives_the_call_and_scratch_can_be_removed(host):
    marker = f"30.{os.getpid()}1"
    ended = host.run(
        f"set -m; sleep {marker} & mkdir -p ~/a/b /tmp/c/d; chmod 0 ~/a/b ~/a /tmp/c; echo done"
    )
    assert ended.stdout == b"done\n"
    assert not processes_with(marker)


def test_nothing_outlives_a_killed_libos(host):
    marker = f"30.{os.getpid()}2"
    process = host.start(f"touch up; sleep {marker} & sleep {marker}")
    assert eventually((host.copy / "up").exists)
    process.kill()
    process.wait()
    assert eventually(lambda: not processes_with(marker))
    assert eventually(lambda: not glob.glob(f"/sys/fs/cgroup/pids/libos-{process.pid}-*"))
    if host.sandbox.image:
        ours = ("ps", "-aq", f"--filter=ancestor={host.sandbox.image}")
        assert eventually(lambda: not host.user.podman(*ours))


def test_inherited_streams_flow_at_once_and_only_the_capture_is_cut(host):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    script = "echo first; read -r line; echo $line; head -c 5000 /dev/zero"
    process = host.start(script, inherit=True, limits=Limits(output=10), streams=streams)
    assert process.stdout.readline() == b"first\n"
    assert process.communicate(b"second\n")[0] == b"second\n" + bytes(5000)
    assert host.result(process)[:4] == (0, b"first\nseco", b"", None)
