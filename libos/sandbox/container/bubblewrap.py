"""The default back end: the host's own programs, in fresh namespaces, under seccomp."""

import contextlib
import ctypes
import functools
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from libos.errors import SandboxError
from libos.sandbox.container import cgroups, hostfs, janitor, listeners, remedy, seccomp, view
from libos.sandbox.container.running import KILLED, Running, within_rlimit
from libos.sandbox.container.spec import Spec
from libos.sandbox.container.streams import Streams

ISOLATION = (
    *("--unshare-user", "--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts"),
    *("--unshare-cgroup", "--cap-drop", "ALL", "--new-session", "--die-with-parent"),
    *("--hostname", view.HOSTNAME),
)
CLONE_NEWNS = 0x20000
MS_RDONLY, MS_NOSUID, MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE = 1, 2, 32, 1 << 12, 1 << 14, 1 << 19


def program() -> str:
    if sys.platform != "linux" or not (found := _which(os.environ.get("PATH", os.defpath))):
        raise SandboxError(remedy.missing_bubblewrap())
    return found


def start(spec: Spec, streams: Streams, stack: ExitStack) -> Running:
    """Bubblewrap waits twice, for its options and at a gate, while limits are put on it."""
    bwrap, as_root = program(), os.getuid() == 0
    # Only a process in a session of its own, inside, can take the pty as its terminal.
    argv = ["setsid", "-c", *spec.argv] if streams.interactive else spec.argv
    group = stack.enter_context(cgroups.fresh())
    with ExitStack() as lent:
        fds: list[int] = []

        def lend(fd: int) -> str:
            lent.callback(os.close, fd)
            fds.append(fd)
            return str(fd)

        options_out, options_in = os.pipe()
        status_out, status_in = os.pipe()
        options = stack.enter_context(open(options_in, "wb"))
        status = stack.enter_context(open(status_out, "rb", buffering=0))
        command = [bwrap, "--args", lend(options_out), "--", *argv]
        words = [*ISOLATION, "--json-status-fd", lend(status_in)]
        gate = _gate(stack)
        words += ["--block-fd", lend(os.dup(gate)), "--seccomp", lend(_memory(seccomp.program()))]
        layout = hostfs.layout(spec)
        words += [word for step in layout.steps for word in step]
        for at, data in layout.files.items():
            words += ["--perms", "0644", "--file", lend(_memory(data)), at]
        for at, data in spec.files.items():
            words += ["--ro-bind-data", lend(_memory(data)), at]
        words += [word for step in layout.seals for word in step]
        words += ["--chdir", str(spec.cwd)]
        # As options, these reach neither the process list nor bubblewrap's own dynamic linker.
        for name, value in {**view.environment(spec), **layout.env, **spec.env}.items():
            words += ["--setenv", name, value]

        def spawn() -> subprocess.Popen[bytes]:
            if as_root:
                _protect_devices()
            with group.spawning() if group else contextlib.nullcontext():
                return streams.spawn(command, env={}, pass_fds=fds)

        if as_root:  # on a thread that stays, as bubblewrap dies with the one that started it
            apart = stack.enter_context(ThreadPoolExecutor(1, "libos-bwrap"))
        process = apart.submit(spawn).result() if as_root else spawn()

    stack.callback(_reap, process)
    stack.enter_context(janitor.covering(f"kill -KILL -{process.pid}"))
    if group:
        group.adopt(process.pid)
        group.limit(spec.limits.memory, spec.limits.processes + 2)
    with contextlib.suppress(BrokenPipeError), options:
        options.write(os.fsencode("\0".join(words) + "\0"))
    cgroups.tidy()
    if not (line := status.readline()):
        raise SandboxError(remedy.bubblewrap_failed(streams.complaint()))
    init = json.loads(line)["child-pid"]
    try:
        handle = os.pidfd_open(init)
        stack.callback(os.close, handle)
        end = stack.enter_context(ExitStack())
        end.callback(_end, init, handle)
        stack.enter_context(janitor.covering(f"kill -KILL {init}"))
        _restrict(init, spec, counted=group is not None)
        listeners.serve(init, spec.listeners, stack)
    except (OSError, SandboxError) as error:
        _reap(process)
        raise SandboxError(remedy.bubblewrap_failed(streams.complaint() or str(error))) from error
    os.write(gate, b"\n")

    def finish(printed: bytes) -> int:
        report = status.readall()
        process.wait()
        end.close()
        # Bubblewrap reports an exit code only for a command that it did start.
        if b"exit-code" in report:
            return int(json.loads(report.splitlines()[-1])["exit-code"])
        if process.returncode in (KILLED, -signal.SIGKILL):
            return KILLED
        if printed.startswith(b"bwrap: execvp ") and not streams.interactive:
            return 127 if b"No such file or directory" in printed else 126
        raise SandboxError(remedy.bubblewrap_failed(printed.decode(errors="replace")))

    kill = functools.partial(_kill, handle)
    return Running("bubblewrap", process, init, 1, group, status_out, kill, finish)


@functools.lru_cache(8)
def _which(path: str) -> str | None:
    return shutil.which("bwrap", path=":".join(p for p in path.split(":") if p.startswith("/")))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _protect_devices() -> None:
    """Make /dev read-only for this thread and its children. Devices can still be written.

    Bubblewrap binds the host's /dev/null and the like, and root could chmod them as their owner.
    """
    if _libc().unshare(CLONE_NEWNS):
        return  # root without CAP_SYS_ADMIN is in a container, whose /dev is not the host's
    sealed = MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID
    for path, flags in ((b"/", MS_REC | MS_SLAVE), (b"/dev", sealed)):
        if _libc().mount(None, path, None, ctypes.c_ulong(flags), None):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


def _memory(data: bytes) -> int:
    fd = os.memfd_create("libos")
    os.pwrite(fd, data, 0)
    return fd


def _gate(stack: ExitStack) -> int:
    """Both ends of a pipe in one descriptor, so that this process dying doesn't open the gate."""
    ends = os.pipe()
    try:
        gate = os.open(f"/proc/self/fd/{ends[0]}", os.O_RDWR)
    finally:
        for end in ends:
            os.close(end)
    stack.callback(os.close, gate)
    return gate


def _restrict(init: int, spec: Spec, counted: bool) -> None:
    """Set inside the user namespace, RLIMIT_NPROC counts the sandbox's processes alone."""
    wanted = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: spec.limits.disk + 1}
    if not counted:  # with room to pass the limit, so that polling sees it and names it
        wanted[resource.RLIMIT_NPROC] = spec.limits.processes + 16
    for kind, most in wanted.items():
        resource.prlimit(init, kind, (within_rlimit(kind, most),) * 2)


def _kill(handle: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(handle, signal.SIGKILL)


def _end(init: int, handle: int) -> None:
    """Kill the sandbox's init, and wait for it unless all it has left to do is unmount."""
    _kill(handle)
    with contextlib.suppress(OSError), open(f"/proc/{init}/task/{init}/children", "rb", 0) as file:
        if not file.read(1):
            return
    gone = select.poll()
    gone.register(handle, select.POLLIN)
    gone.poll()


def _reap(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
