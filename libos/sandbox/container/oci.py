"""The OCI back end, through podman or Docker.

The container starts with a shell that only waits. That it answers proves the sandbox works, and
gives time to add listeners; the command then joins it with `exec`.
"""

import contextlib
import csv
import io
import os
import resource
import select
import shlex
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from libos.errors import SandboxError
from libos.sandbox.container import cgroups, janitor, listeners, remedy, seccomp, view
from libos.sandbox.container.running import Running, within_rlimit
from libos.sandbox.container.spec import Spec
from libos.sandbox.container.streams import Streams
from libos.sandbox.container.toolchains import real

ISOLATION = (
    *("--pull=never", "--network=none", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
    *("--read-only", "--log-driver=none", "--no-healthcheck", f"--hostname={view.HOSTNAME}"),
    *("--security-opt=label=disable", "--ulimit=core=0"),
)
# By default podman passes on the host's proxy settings, and adds folders that no limit counts.
PODMAN = (
    "--http-proxy=false",
    "--read-only-tmpfs=false",
    "--image-volume=ignore",
    "--systemd=false",
)
ENVIRONMENT = "/run/libos/env"
# While it waits for `cat`, the shell reaps orphans. It ends with its input, and so with libos.
WAIT = "echo | cat || exit; until cat; do :; done"
BEGIN = f'. {ENVIRONMENT} && echo >/proc/1/fd/1 && exec "$@"'
BEGUN_SECONDS = 5
OPEN_FILES = 1024 * 1024
OVERHEAD = 2  # the waiting shell and its `cat`
RUNTIME_THREADS = 16  # what the runtime needs for a moment to start the command


def engine() -> str | None:
    return next((name for name in ("podman", "docker") if shutil.which(name)), None)


def start(spec: Spec, streams: Streams, stack: ExitStack) -> Running:
    if not (tool := engine()):
        raise SandboxError(remedy.missing_engine())
    image, name = str(spec.sandbox.image), f"libos-{os.urandom(8).hex()}"
    if spec.listeners and (sys.platform != "linux" or "runsc" in (spec.sandbox.runtime or "")):
        raise SandboxError(
            "Nothing ran: a container with a kernel of its own can't be given network access. "
            "Run it with no network, or use runc, crun or bubblewrap on Linux."
        )
    run = [tool, "run", "--rm", "-i", f"--name={name}", *_options(spec, tool), *_mounts(spec)]
    run += ["--entrypoint=/bin/sh", "--", image, "-c", WAIT]
    remove = [tool, "rm", "--force", *(["--time=0"] if tool == "podman" else []), name]
    janitor.cover(stack, shlex.join(remove))
    pipe = subprocess.PIPE
    holder = stack.enter_context(
        subprocess.Popen(run, 0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
    )
    stack.callback(_call, remove)
    answers = holder.stdout
    if not (answers and answers.read(1)):
        said = holder.communicate()[1].decode(errors="replace")
        raise SandboxError(remedy.engine_failed(tool, image, said))

    init = group = None
    if sys.platform == "linux":
        init = _init(tool, name)
        group = cgroups.of(init)
        # Rootless engines may have no group to give, and then leave the container in ours.
        if group and not all("libpod" in folder or "docker" in folder for folder in group):
            group = None
        if group == cgroups.of("self"):
            group = None
        try:
            listeners.serve(listeners.bind(init, spec.listeners, stack), spec.listeners, stack)
        except SandboxError as error:
            raise SandboxError(f"Nothing ran: {error}. Use podman or bubblewrap.") from error

    flags = ["-it", "--detach-keys="] if streams.interactive else ["-i"]
    shell = ["/bin/sh", "-c", BEGIN, "sh", *spec.argv]
    process = streams.spawn([tool, "exec", *flags, name, *shell])
    stack.callback(process.wait)
    stack.callback(process.kill)
    ended, alive = os.pipe()
    stack.callback(os.close, ended)

    def announce() -> None:
        process.wait()
        os.close(alive)

    threading.Thread(target=announce, name="libos-exec", daemon=True).start()

    def kill() -> None:
        process.kill()  # first, or the engine waits for output that nobody is reading
        _call([tool, "kill", name])

    def finish(printed: bytes) -> int:
        code = process.wait()
        # The engine's own failures are exit codes too, so the command first says that it began.
        begun = select.poll()
        begun.register(answers, select.POLLIN)
        if code and not (begun.poll(BEGUN_SECONDS * 1000) and answers.read(1)):
            raise SandboxError(remedy.engine_failed(tool, image, printed.decode(errors="replace")))
        return code if code >= 0 else 128 - code

    return Running(tool, process, init, OVERHEAD, group, ended, kill, finish)


def _options(spec: Spec, tool: str) -> list[str]:
    limits, profile = spec.limits, spec.scratch / "seccomp.json"
    profile.write_text(seccomp.profile())
    processes = min(limits.processes + OVERHEAD + RUNTIME_THREADS, cgroups.MOST_PIDS)
    options = [
        *ISOLATION,
        f"--security-opt=seccomp={profile}",
        f"--user={os.getuid()}:{os.getgid()}",
        f"--workdir={spec.cwd}",
        f"--memory={limits.memory}",
        f"--memory-swap={limits.memory}",
        f"--pids-limit={processes}",
        f"--ulimit=fsize={within_rlimit(resource.RLIMIT_FSIZE, limits.disk + 1)}",
    ]
    if tool == "podman":
        options += [*PODMAN, *(f"--security-opt=mask={path}" for path in view.private_in_proc())]
        # Podman's own defaults can be above our hard limits, and then it can't start.
        files = within_rlimit(resource.RLIMIT_NOFILE, OPEN_FILES)
        options += [f"--ulimit=nofile={files}"]
        options += [f"--ulimit=nproc={within_rlimit(resource.RLIMIT_NPROC, processes)}"]
        options += ["--userns=keep-id"] if os.getuid() else []
    return [*options, *([f"--runtime={spec.sandbox.runtime}"] if spec.sandbox.runtime else [])]


def _mounts(spec: Spec) -> list[str]:
    if any(mount.lowers for mount in spec.mounts):
        raise SandboxError(
            "Nothing ran: an OCI container takes a copy of a folder, not an overlay."
        )
    binds = {
        Path("/tmp"): (spec.scratch / "tmp", True),
        view.home(spec): (spec.scratch / "home", True),
    }
    mounted = [path for mount in spec.mounts for path in (mount.at, real(mount.at))]
    seen = view.arrange(spec.expose, [*spec.masked, *view.exposed_sockets(spec.expose)], mounted)
    binds |= {path: (path, False) for path in seen.shown}
    hidden = {path: path for path in seen.hidden} | view.masked_in_mounts(spec)
    for path in spec.expose:  # an engine can't add links, so one is replaced by its target
        if real(path) in binds and not any(at.is_relative_to(real(path)) for at in hidden):
            binds[path] = binds[real(path)]
    (spec.scratch / "empty").mkdir()
    (spec.scratch / "blank").touch(0)
    for at, secret in hidden.items():
        binds[at] = (spec.scratch / ("empty" if secret.is_dir() else "blank"), False)
    binds |= {mount.at: (mount.source, mount.writable) for mount in spec.mounts}
    # In a file, values reach neither the process list nor the engine's own environment.
    env = {**view.environment(spec), **spec.env}
    script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
    identity = view.gitconfig(os.path.expanduser("~"), mounted[0] if mounted else Path("/"))
    files = {ENVIRONMENT: os.fsencode(script), "/etc/gitconfig": identity, "/etc/hosts": view.HOSTS}
    for number, (name, data) in enumerate((files | spec.files).items()):
        (spec.scratch / f"file{number}").write_bytes(data)
        binds[Path(name)] = (spec.scratch / f"file{number}", False)
    for at, (source, _) in binds.items():
        # A rootless engine would make these as another user, and they could not be removed.
        above = next((folder for folder in at.parents if folder in binds), None)
        if above in (Path("/tmp"), view.home(spec)):
            point = binds[above][0] / at.relative_to(above)
            (point if source.is_dir() else point.parent).mkdir(parents=True, exist_ok=True)
            point.touch()
    return [_bind(at, *binds[at]) for at in sorted(binds)]


def _bind(at: Path, source: Path, writable: bool) -> str:
    """Both engines read this as CSV."""
    fields = ["type=bind", f"source={source}", f"target={at}", *([] if writable else ["readonly"])]
    line = io.StringIO()
    csv.writer(line).writerow(fields)
    return "--mount=" + line.getvalue().removesuffix("\r\n")


def _init(tool: str, name: str) -> int:
    done = _call([tool, "inspect", "--format={{.State.Pid}}", name])
    with contextlib.suppress(ValueError):
        return int(done.stdout)
    raise SandboxError(f"Nothing ran: {tool} lost its container: {done.stderr.strip()}")


def _call(argv: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True
    )
