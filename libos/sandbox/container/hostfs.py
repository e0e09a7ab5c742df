"""The file system that bubblewrap builds from an allow-list of the host's."""

import functools
import glob
import os
import pwd
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from libos.mounts import Mount
from libos.sandbox.container import toolchains, view
from libos.sandbox.container.spec import Spec
from libos.sandbox.container.toolchains import SYSTEM, real, within

RESCAN_SECONDS = 10
SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
ETC = (
    *("alternatives", "ld.so.cache", "ld-musl-*", "localtime", "os-release", "protocols"),
    *("services", "ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/tls/certs"),
    *("pki/tls/cert.pem", "pki/ca-trust/extracted", "ca-certificates/extracted"),
    *("crypto-policies", "java", "java-*", "maven/m2.conf"),
)
SETTINGS = (Path("/usr/etc"), Path("/usr/local/etc"))

Step = tuple[str, ...]
"""One option of bubblewrap, whose last word is a path in the sandbox."""


class Layout(NamedTuple):
    steps: list[Step]
    seals: list[Step]
    """These come last, since mount points can't be made in a read-only folder."""
    files: dict[str, bytes]
    """Copied into the root folder, which is cheaper than a mount each."""
    env: dict[str, str]
    sources: list[str]
    """The host's paths that are shown or hidden. A mount stays with a file that is replaced."""


def layout(spec: Spec) -> Layout:
    mounted = tuple(mount.at for mount in spec.mounts)
    masked = (*filter(os.path.exists, spec.masked), *view.exposed_sockets(spec.expose))
    user = (os.environ.get("PATH", ""), os.path.expanduser("~"), os.environ.get("RUSTUP_HOME"))
    host = _scans(time.monotonic() // RESCAN_SECONDS)(*user, mounted, tuple(spec.expose), masked)
    home = view.home(spec)
    steps = [
        ("--bind", f"{spec.scratch}/tmp", "/tmp"),
        ("--bind", f"{spec.scratch}/home", str(home)),
        *host.steps,
        *map(_mount, spec.mounts),
    ]
    taken = [Path(step[-1]) for step in steps[2:]]
    for alias, folder in spec.aliases.items():
        if not (within(alias, taken) or any(within(each, [alias]) for each in (home, *taken))):
            steps.append(("--symlink", str(folder), str(alias)))
    seals = list(host.seals)
    sources = [*host.sources, *(str(lower) for mount in spec.mounts for lower in mount.lowers)]
    for at, secret in view.masked_in_mounts(spec).items():
        _hide(at, secret.is_dir(), steps, seals)
        sources.append(str(secret))
    steps.sort(key=lambda step: step[-1].count("/"))
    name = host.env["USER"]
    passwd = f"{name}:x:{os.getuid()}:{os.getgid()}::{home}:/bin/sh\n"
    files = {"/etc/passwd": os.fsencode(passwd)} if "/etc/group" in host.files else {}
    return Layout(steps, seals, {**host.files, **files}, host.env, sources)


def _mount(mount: Mount) -> Step:
    if not mount.lowers:
        return ("--bind" if mount.writable else "--ro-bind", str(mount.source), str(mount.at))
    layers = [*reversed(mount.lowers), *([] if mount.writable else [mount.source])]
    top = ["--overlay", mount.source, mount.work] if mount.writable else ["--ro-overlay"]
    words = [*(word for layer in layers for word in ("--overlay-src", layer)), *top, mount.at]
    return tuple(map(str, words))


@functools.lru_cache(1)
def _scans(period: float) -> Callable[..., Layout]:
    """A cache for each period, so that no stale layout is kept."""
    return functools.lru_cache(64)(_scan)


def _scan(
    path: str,
    user_home: str,
    rustup: str | None,
    mounted: tuple[Path, ...],
    expose: tuple[Path, ...],
    masked: tuple[Path, ...],
) -> Layout:
    home, workspaces = real(Path(user_home)), [*mounted, *map(real, mounted)]
    entries = [Path(entry) for entry in dict.fromkeys(path.split(":")) if entry.startswith("/")]
    tools = toolchains.find(entries, home, workspaces)
    etc = [Path(name) for pattern in ETC for name in glob.glob(f"/etc/{pattern}")]
    folders = [tool for tool in tools if not within(real(tool), SYSTEM)]
    secrets = [secret for top in (*folders, *SETTINGS) for secret in toolchains.credentials(top)]
    if os.getuid() == 0:
        secrets += [p for top in (*etc, *SETTINGS) for p in view.private(top)]
    asked = [real(path) for path in expose]
    hide = [*masked, *(secret for secret in secrets if real(secret) not in asked)]
    seen = view.arrange([*SYSTEM, *etc, *tools, *expose], hide, workspaces)

    steps: list[Step] = [("--proc", "/proc"), ("--dev", "/dev"), ("--symlink", "/tmp", "/var/tmp")]
    seals: list[Step] = [("--remount-ro", "/proc"), ("--remount-ro", "/")]
    name = _user_name()
    files = {
        "/etc/group": os.fsencode(f"{name}:x:{os.getgid()}:\n"),
        "/etc/hosts": view.HOSTS,
        "/etc/gitconfig": view.gitconfig(user_home, mounted[0] if mounted else Path("/")),
    }
    files = {
        at: text for at, text in files.items() if not within(Path(at), [*seen.shown, *mounted])
    }
    for shown in seen.shown:
        if shown in etc and shown.is_file() and os.access(shown, os.R_OK):
            files[str(shown)] = shown.read_bytes()
        else:
            steps.append(("--ro-bind-try", str(shown), str(shown)))
    steps += [("--symlink", to, str(at)) for at, to in seen.links.items()]
    for secret in (*seen.hidden, *view.private_in_proc()):
        _hide(secret, secret.is_dir(), steps, seals)
    usable = [str(entry) for entry in entries if within(real(entry), [*seen.shown, *workspaces])]
    env = {"PATH": ":".join(dict.fromkeys([*usable, *SYSTEM_PATH])), "USER": name}
    if rustup or os.path.isdir(home / ".rustup"):
        env["RUSTUP_HOME"] = rustup or str(home / ".rustup")
    return Layout(steps, seals, files, env, [*map(str, [*seen.shown, *seen.hidden])])


def _hide(at: Path, folder: bool, steps: list[Step], seals: list[Step]) -> None:
    if folder:
        steps.append(("--tmpfs", str(at)))
        seals.append(("--remount-ro", str(at)))
    else:  # a device on a mount without devices, which can't be opened
        steps.append(("--ro-bind", "/dev/null", str(at)))


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return "user"
