"""What a command sees of the host: its environment, and which paths are shown or hidden."""

import contextlib
import functools
import itertools
import os
import shutil
import stat
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from libos import limits
from libos.errors import BadInput
from libos.mounts import OPAQUE
from libos.sandbox.container.spec import Spec
from libos.sandbox.container.toolchains import SYSTEM, real, within

SPARE_HOME = Path("/run/home")
HOSTNAME = "libos"
HOSTS = f"127.0.0.1 localhost {HOSTNAME}\n".encode()
RESERVED = (*SYSTEM, Path("/etc"), Path("/dev"), Path("/proc"), Path("/sys"))


class View(NamedTuple):
    """Host paths appear under their real names only, so that one mask hides each for good."""

    shown: list[Path]
    links: dict[Path, str]
    hidden: list[Path]


def arrange(wanted: Iterable[Path], hide: Iterable[Path], mounted: list[Path]) -> View:
    """Show `wanted` less `hide`. What lies in `mounted` folders comes from the branch alone."""
    hidden = _outermost(real(path) for path in hide if os.path.exists(path))
    links: dict[Path, str] = {}
    targets = [_follow(path, links) for path in wanted if os.path.exists(path)]
    shown = _outermost(path for path in targets if not within(path, [*hidden, *mounted]))
    return View(
        shown,
        {at: to for at, to in links.items() if not within(at, [*shown, *hidden, *mounted])},
        [path for path in hidden if within(path, shown) and not within(path, mounted)],
    )


def masked_in_mounts(spec: Spec) -> dict[Path, Path]:
    """Where a mount would show a masked path, as when the store lies in the user's folder."""
    found = {}
    masked = [os.path.realpath(path) for path in spec.masked if os.path.exists(path)]
    for mount in spec.mounts if masked else ():
        layers = [os.path.realpath(layer) for layer in (mount.source, *mount.lowers)]
        for path, (depth, layer) in itertools.product(masked, enumerate(layers)):
            if path.startswith(f"{layer}/"):
                inner = Path(path).relative_to(layer)
                # To mask what a layer above has deleted would create it again.
                if not any(_deletes(Path(above), inner) for above in layers[:depth]):
                    found[mount.at / inner] = Path(path)
    return {at: found[at] for at in _outermost(found)}


def exposable(named: Path) -> Path:
    path = real(named)
    if not (os.path.isdir(path) or os.path.isfile(path)):
        why = "is not a file or a folder" if os.path.exists(path) else "does not exist"
        raise BadInput(f"{named} can't be exposed: it {why}.")
    if path == Path("/") or within(path, RESERVED[-3:]):
        raise BadInput(f"{named} can't be exposed: it would show the host's kernel and devices.")
    return path


def exposed_sockets(expose: Iterable[Path]) -> list[Path]:
    """A read-only mount doesn't stop a connection, so sockets in exposed folders are hidden."""
    folders = [*map(exposable, expose)]
    if not folders or not os.path.exists("/proc/net/unix"):
        return []
    with open("/proc/net/unix", errors="surrogateescape") as table:
        names = {line.rstrip("\n").split(None, 7)[-1] for line in table}
    bound = [real(Path(name)) for name in names if name.startswith("/")]
    return [path for path in bound if within(path, folders)]


def home(spec: Spec) -> Path:
    """The private home has the user's own path, so that `~/x` finds an exposed `~/x`."""
    return _home(os.path.expanduser("~"), (*(m.at for m in spec.mounts), *spec.expose))


def environment(spec: Spec) -> dict[str, str]:
    term = os.environ.get("TERM", "dumb") if spec.inherit else "dumb"
    return {"HOME": str(home(spec)), "TMPDIR": "/tmp", "LANG": "C.UTF-8", "TERM": term}


@functools.lru_cache(64)
def gitconfig(user_home: str, folder: Path) -> bytes:
    """The user's name and email as git sees them in `folder`, and none of their other settings."""
    identity = {b"name": b"libos", b"email": b"libos@localhost"}
    if git := shutil.which("git", path=f"{os.defpath}:/usr/local/bin"):
        query = ["config", "-z", "--global", "--includes", "--get-regexp", r"^user\.(name|email)$"]
        where = ["-C", str(folder if os.path.isdir(folder) else "/")]
        done = subprocess.run([git, *where, *query], stdin=subprocess.DEVNULL, capture_output=True)
        for setting in done.stdout.split(b"\0")[:-1]:
            key, _, value = setting.partition(b"\n")
            escaped = value.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b" ")
            identity[key.removeprefix(b"user.")] = escaped
    return b"[user]\n" + b"".join(b'\t%s = "%s"\n' % setting for setting in identity.items())


def private(path: Path) -> list[Path]:
    """What other users can't read at or below `path`. Root owns it even with no capabilities."""
    try:
        mode = path.lstat().st_mode
        if not mode & stat.S_IROTH:
            return [path]
        return [p for child in path.iterdir() for p in private(child)] if stat.S_ISDIR(mode) else []
    except FileNotFoundError:
        return []


@functools.cache
def private_in_proc() -> list[Path]:
    """Kernel tables that only root can read. Those that also need a capability are left out."""
    if os.getuid() or not os.path.isdir("/proc"):
        return []
    names = [name for name in os.listdir("/proc") if name not in ("kmsg", "kcore")]
    paths = [Path("/proc", name) for name in names if not name.isdigit()]
    return [p for p in paths if p.lstat().st_mode & (stat.S_IRUSR | stat.S_IROTH) == stat.S_IRUSR]


def _deletes(layer: Path, inner: Path) -> bool:
    for part in inner.parts:
        layer /= part
        if os.path.islink(layer) or not layer.is_dir():
            return os.path.lexists(layer)
        with contextlib.suppress(OSError):
            if os.getxattr(layer, OPAQUE) == b"y":
                return True
    return False


@functools.lru_cache(64)
def _home(user_home: str, covered: tuple[Path, ...]) -> Path:
    path = real(Path(user_home))
    taken = Path("/tmp").is_relative_to(path) or within(path, [*RESERVED, *map(real, covered)])
    return SPARE_HOME if taken else path


def _outermost(paths: Iterable[Path]) -> list[Path]:
    kept: list[Path] = []
    for path in sorted(set(paths), key=lambda path: path.parts):
        if not within(path, kept[-1:]):
            kept.append(path)
    return kept


def _follow(path: Path, links: dict[Path, str]) -> Path:
    """Resolve `path`, noting each link on the way."""
    done, rest, hops = Path("/"), list(path.absolute().parts), 0
    while rest:
        part = rest.pop(0)
        done = done.parent if part == ".." else done / part
        if os.path.islink(done):
            if (hops := hops + 1) > limits.LINK_HOPS:
                raise BadInput(f"{path} goes through too many symbolic links.")
            links[done] = os.readlink(done)
            done, rest = done.parent, [*Path(links[done]).parts, *rest]
    return done
