"""Find what the programs on the user's PATH need, and no more of the folders around them."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

SYSTEM = tuple(map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")))

# Any of these marks the folder above `bin` as one installation: a venv, a Python, a conda
# environment, Node, a JDK, Go, Rust, Homebrew, Maven.
MARKS = (
    *("pyvenv.cfg", "lib/python3*/os.py", "conda-meta", "lib/node_modules", "include/node"),
    *("lib/modules", "pkg/tool", "lib/rustlib", "Cellar", "bin/m2.conf"),
)
PARTS = (
    *("bin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg", "conda-meta", "ssl"),
    *("*-conda-linux-gnu", "conf", "release", "pkg", "src", "go.env", "Cellar", "opt", "boot"),
)
PYTHON_PARTS = PARTS[:9]
# Beside `shims`, in rbenv and its relatives.
SHIM_PARTS = ("shims", "bin", "libexec", "plugins", "versions", "version", "installs", "*env.d")
CREDENTIALS = (
    *(".npmrc", "npmrc", ".pypirc", "pip.conf", ".condarc", ".netrc", ".env", ".env.*"),
    *("credentials", "credentials.*", "settings.xml"),
)


def find(entries: list[Path], home: Path, workspaces: list[Path]) -> list[Path]:
    """The paths to show so that the programs in the folders `entries` run."""
    found: list[Path] = []
    for entry in entries:
        if within(entry, workspaces) or within(real(entry), workspaces):
            # An agent may have written this one, so nothing in it is believed but a real Python.
            found += _python_of(entry.parent)
        elif not home.is_relative_to(real(entry)):
            if not within(real(entry), SYSTEM):
                found += _installation(entry, home)
            found += _linked(entry, home, workspaces)
    for workspace in workspaces:
        found += [*_python_of(workspace / ".venv"), *_python_of(workspace / "venv")]
    # The home folder and those above it are never a toolchain, whatever links lead there.
    return [path for path in dict.fromkeys(found) if not home.is_relative_to(real(path))]


def credentials(folder: Path) -> list[Path]:
    return _matching(folder, CREDENTIALS)


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def within(path: Path, folders: list[Path] | tuple[Path, ...]) -> bool:
    return any(path.parts[: len(folder.parts)] == folder.parts for folder in folders)


def _installation(entry: Path, home: Path) -> list[Path]:
    prefix = entry.parent
    if entry.name == "shims":
        # A mount costs 0.15 ms, and the folders of pyenv and rustup hold nothing but programs.
        whole = os.path.exists(prefix / "libexec/pyenv")
        return [prefix] if whole else _matching(prefix, SHIM_PARTS)
    if os.path.exists(entry / "rustup"):
        rustup = Path(os.environ.get("RUSTUP_HOME") or home / ".rustup")
        return [entry, rustup] if os.path.isdir(rustup / "toolchains") else [entry]
    if real(prefix) == home / ".local":  # `share` holds keyrings and history
        return [entry, *_matching(prefix, ("lib",))]
    if entry.name != "bin" or real(prefix) == home or not _marked(prefix, MARKS):
        return [entry]
    if os.path.exists(prefix / "pyvenv.cfg"):  # it may be a project's own folder
        return [*_matching(prefix, PYTHON_PARTS), *_python_of(prefix)]
    return _matching(prefix, PARTS)


def _linked(entry: Path, home: Path, workspaces: list[Path]) -> Iterator[Path]:
    """Installers such as pipx, uv and npm put a link on the PATH and the program elsewhere."""
    if within(real(entry), SYSTEM) and not entry.is_relative_to("/usr/local"):
        return
    for link in _matching(entry, ("*",)):
        if not os.path.islink(link) or within(target := real(link), [*SYSTEM, *workspaces]):
            continue
        if os.path.isfile(target) and os.access(target, os.X_OK):
            yield link
            packages = [folder for folder in target.parents if folder.name == "node_modules"]
            if packages:
                yield packages[-1]
            elif _marked(target.parent.parent, MARKS) and target.parent.name == "bin":
                yield from _installation(target.parent, home)


def _python_of(venv: Path) -> list[Path]:
    """The installation that a venv's interpreter links to, or was copied from."""
    if not os.path.isfile(venv / "pyvenv.cfg") or not os.access(venv / "pyvenv.cfg", os.R_OK):
        return []
    with open(venv / "pyvenv.cfg", errors="replace") as file:
        lines = [line.partition("=") for line in file.read(8192).replace("\0", "").splitlines()]
    homes = [Path(value.strip()).parent for key, _, value in lines if key.strip() == "home"]
    python = venv / "bin/python"
    found = []
    for prefix in (*homes, real(python).parent.parent):
        if prefix.is_absolute() and _marked(prefix, ("lib/python3*/os.py",)):
            found += _matching(prefix, ("bin", "lib", "lib64", "include", "ssl"))
    return [*found, python] if within(real(python), [real(path) for path in found]) else found


def _marked(prefix: Path, marks: tuple[str, ...]) -> bool:
    return bool(_matching(prefix, marks))


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [folder / name for p in patterns for name in sorted(glob.glob(p, root_dir=folder))]
