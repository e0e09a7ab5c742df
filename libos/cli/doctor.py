"""`agentctl doctor`: tries what libos needs. Each check returns what it found, or raises a fix."""

import os
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import libos
from libos.cli.commands import FAILED, FINE, app, command
from libos.cli.output import emit, table
from libos.cli.parameters import flag, option


class _Lacking(Exception):
    """What most agents do without, so it is no failure."""


class _Unwise(Exception):
    """It works, but with less protection than it could have."""


@command(app)
def doctor(
    build: Annotated[bool, flag("Build the sandbox if need be.")] = False,
    image: Annotated[str | None, option("NAME", "An OCI image to try.")] = None,
    runtime: Annotated[str | None, option("NAME", "And its runtime.")] = None,
) -> int:
    """Try what libos needs, and say how to mend what fails."""
    trials: dict[str, Callable[[], str]] = {
        "python": _python,
        "sqlite": _sqlite,
        **({"postgres": _postgres, "role": _role} if libos.Kernel().place.url else {}),
        "permissions": _permissions,
        "head": _head,
        "sync": _sync,
        "apply": _apply,
        "sandbox": lambda: _sandbox(build),
        "bubblewrap": _bubblewrap,
        "oci": lambda: _oci(image, runtime),
    }
    checks = [{"name": name, **_try(trial)} for name, trial in trials.items()]
    healthy = all(check["ok"] is not False for check in checks)
    words = {True: "ok", False: "FAILED", None: "missing"}
    rows = [
        ("warning" if "warning" in check else words[check["ok"]], check["name"], check["detail"])
        for check in checks
    ]
    emit({"ok": healthy, "checks": checks}, table(rows))
    return FINE if healthy else FAILED


def _try(trial: Callable[[], str]) -> dict[str, Any]:
    try:
        return {"ok": True, "detail": trial()}
    except _Lacking as error:
        return {"ok": None, "detail": str(error)}
    except _Unwise as error:
        return {"ok": True, "warning": True, "detail": str(error)}
    except ImportError as error:
        fix = "Use a Python that has the sqlite3 module, and reinstall libos with its dependencies."
        return {"ok": False, "detail": f"{error}. {fix}"}
    except OSError as error:
        fix = "Check free space and permissions, or set LIBOS_HOME or TMPDIR to another folder."
        return {"ok": False, "detail": f"{error}. {fix}"}
    except libos.LibosError as error:
        return {"ok": False, "detail": str(error)}


def _python() -> str:
    """Deciding by a condition and a regular expression loads the native libraries."""
    rule = "{id: r, effect: permit, op: tool, args: {a: {regex: b}}, when: \"op == 'tool'\"}"
    decision = libos.Policy.parse(f"rules: [{rule}]").decide(libos.Action("tool", "t", {"a": "b"}))
    if decision.verdict != "permit":
        raise libos.LibosError("Policies don't work. Reinstall cel-expr-python and google-re2.")
    return f"{platform.python_version()} at {sys.executable}"


def _sqlite() -> str:
    import sqlite3
    import tempfile

    if sqlite3.sqlite_version_info < (3, 24):
        raise libos.LibosError(f"{sqlite3.sqlite_version} is too old. Use a Python with 3.24+.")
    with (
        tempfile.TemporaryDirectory() as home,
        libos.Kernel(libos.Policy.permissive(), home, database="") as k,
    ):
        with k.attach("doctor") as proc:
            proc.sync(proc.now())
        k.verify()
    return f"{sqlite3.sqlite_version}; a trial store was written and verified"


def _postgres() -> str:
    from libos.audit.server import Server

    server = Server(libos.Kernel().place.url)
    version, syncs = server.ask(
        """SELECT current_setting('server_version'),
            current_setting('fsync') = 'on' AND current_setting('full_page_writes') = 'on'"""
    )
    if not syncs:
        raise _Unwise(f"A power cut can damage {server}. Turn on fsync and full_page_writes.")
    return f"{version} at {server}"


def _role() -> str:
    from libos.audit.server import Server

    role, superuser, owner = Server(libos.Kernel().place.url).ask(
        """SELECT rolname, rolsuper, coalesce((SELECT pg_has_role(relowner, 'MEMBER')
                OR pg_has_role(nspowner, 'MEMBER') OR has_table_privilege(it.oid, 'DELETE,TRUNCATE')
                OR has_column_privilege(it.oid, 'leaf', 'UPDATE')
            FROM pg_class it JOIN pg_namespace space ON space.oid = relnamespace
            WHERE it.oid = to_regclass('records')), true)
        FROM pg_roles WHERE rolname = current_user"""
    )
    if superuser or owner:
        raise _Unwise(
            f"{role} {'is a superuser' if superuser else 'owns the tables, or has such rights'}, "
            "so it could delete records. Make another role, run `agentctl database migrate "
            "--role NAME`, and put that role in LIBOS_DATABASE_URL."
        )
    return f"{role} can add records, and can't change or delete a leaf"


def _permissions() -> str:
    home = libos.Kernel().home
    if not home.exists():
        return f"no store yet; the first run makes it at {home}"
    if not home.is_dir() or home.stat().st_uid != os.geteuid():
        raise libos.LibosError(f"{home} is not a folder of yours. Set LIBOS_HOME to one that is.")
    mode = home.stat().st_mode
    exposed = mode & 0o011 and any(p.is_file() and p.stat().st_mode & 0o066 for p in home.iterdir())
    if exposed or mode & 0o022:
        raise libos.LibosError(f"Other users can get at the store. Run `chmod -R go= {home}`.")
    return f"{home} is private"


def _head() -> str:
    with libos.Kernel() as kernel:
        if not kernel.newest(1, all=True).processes:
            return "nothing has run yet"
        return f"signed over {kernel.head().splitlines()[1]} records; `audit verify` checks each"


def _apply() -> str:
    with libos.Kernel() as kernel:
        kernel.recover()
    return "none is half done"


def _bubblewrap() -> str:
    import tempfile

    from libos.sandbox.container import probe
    from libos.sandbox.container.spec import Sandbox

    try:
        started, home = probe.check(Sandbox()), libos.Kernel().home
    except libos.SandboxError as error:
        raise _Lacking(
            f"{str(error).removeprefix('Nothing ran: ')} Only `exec` needs it."
        ) from error
    with tempfile.TemporaryDirectory(dir=home if home.exists() else None) as folder:
        overlay = probe.overlay_works(Sandbox(), Path(folder))
    return f"{started}; workspaces are {'overlays' if overlay else 'copied for each command'}"


def _oci(image: str | None, runtime: str | None) -> str:
    from libos.sandbox.container import oci, probe
    from libos.sandbox.container.spec import Sandbox

    if image or runtime:
        return probe.check(Sandbox(image, runtime))
    if engine := oci.engine():
        return f"{engine} is installed, and not tried: `doctor --image NAME` starts an image"
    return "neither podman nor Docker is installed; only `sandbox: {image: ...}` needs one"


def _sync() -> str:
    import tempfile

    home = libos.Kernel().home
    seconds = []
    with tempfile.TemporaryFile(dir=next(p for p in (home, *home.parents) if p.exists())) as file:
        for _ in range(9):
            os.write(file.fileno(), bytes(4096))
            start = time.perf_counter()
            os.fsync(file.fileno())
            seconds.append(time.perf_counter() - start)
    return (
        f"{sorted(seconds)[4] * 1000:.2f} ms on the store's disk; each external call waits for one"
    )


def _sandbox(build: bool) -> str:
    import tempfile

    from libos.sandbox.build import cache_folder, is_built

    if not (build or is_built()):
        return "not built; its first use builds it, and so does `agentctl doctor --build`"
    with (
        tempfile.TemporaryDirectory() as home,
        libos.Kernel(libos.Policy.permissive(), home, database="") as kernel,
        kernel.attach("doctor", grants=[{"op": "code"}]) as proc,
    ):
        result = proc.sync(proc.code("import sys; print(sys.version.split()[0], sys.platform)"))
    if not result.ok:
        raise libos.SandboxError(f"{result.error} Delete {cache_folder()} and use --build.")
    return f"built, and runs Python {result.stdout.strip().replace(' ', ' on ')}"
