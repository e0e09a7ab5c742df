import os
from dataclasses import replace

import pytest

from libos.audit.store import Place
from libos.memory.apply import apply, undo
from libos.memory.branch import Branch
from libos.memory.changes import diff
from libos.memory.snapshot import snapshot
from libos.memory.stage import Stage, renamed_by
from libos.sandbox.container import probe
from libos.sandbox.container.command import Command
from libos.sandbox.container.spec import Sandbox, Spec
from tests.memory.folders import GIT, shell, state
from tests.needs import needs_bubblewrap
from tests.stores import stored


class Workspace:
    """A real folder and a store."""

    def __init__(self, store, folder):
        self.store, self.folder, self.overlay = store, folder, False
        self.staged = None
        folder.mkdir()

    def __truediv__(self, path):
        return self.folder / path

    def fill(self, files):
        for path, text in files.items():
            (self / path).parent.mkdir(parents=True, exist_ok=True)
            (self / path).write_text(text)

    def start(self, files=None, hide=()):
        self.fill(files or {})
        self.hide = set(hide)
        self.base = snapshot(self.store, self.folder, self.hidden, repr(sorted(hide)))
        return Branch(self.store, self.folder, self.base)

    def hidden(self, path, is_folder):
        return path in self.hide or path.endswith(".env")

    def stage(self, branch, movable=()):
        view = repr(sorted(self.hide))
        tree, since, self.staged = branch.tree, self.staged, branch.tree
        return Stage(self.store, self.folder, tree, self.hidden, view, self.overlay, movable, since)

    def inside(self, stage, script):
        spec = Spec(
            argv=["sh", "-ec", f"umask 022; {script}"],
            cwd=self.folder.resolve(),
            mounts=stage.mounts,
            scratch=stage.scratch,
            env={**GIT, "PATH": "/usr/bin:/bin"},
        )
        ended = Command(spec).run()
        assert ended.exit_code == 0, ended.stderr
        return os.fsdecode(ended.stdout)

    def run(self, branch, script):
        """The branch after a command, whose output and stage are kept in `out` and `last`."""
        with self.stage(branch, renamed_by(script)) as self.last:
            self.out = self.inside(self.last, script)
            return replace(branch, tree=self.last.collect())

    def show(self, branch, script):
        assert self.run(branch, script) == branch
        return self.out

    def shell(self, script):
        return shell(script, self.folder)

    def diff(self, branch):
        return diff(self.store, self.folder, self.base, branch.tree)

    def apply(self, branch):
        self.applied = apply(self.store, self.folder, self.diff(branch), label="test")
        return self.applied.paths

    def undo(self):
        return undo(self.store, self.folder, self.applied.undo)

    def state(self):
        return state(self.folder)

    def stored(self):
        """The bytes of every file in the store."""
        self.store.close()
        return stored(self.store.root)


@pytest.fixture
def store(home):
    mask = os.umask(0o022)
    store = Place(home, os.environ.get("LIBOS_DATABASE_URL", "")).open()
    yield store
    store.close()
    os.umask(mask)


@pytest.fixture
def workspace(store, tmp_path_factory):
    return lambda: Workspace(store, tmp_path_factory.mktemp("user") / "work")


@pytest.fixture
def work(workspace):
    return workspace()


SANDBOXED = [needs_bubblewrap, pytest.mark.slow]


@pytest.fixture(params=[pytest.param(kind, marks=SANDBOXED) for kind in ("overlay", "copy")])
def overlay(request, store):
    if request.param == "overlay" and not probe.overlay_works(Sandbox(), store.home.parent):
        pytest.skip("bubblewrap can't mount an overlay here")
    return request.param == "overlay"


@pytest.fixture
def box(work, overlay):
    """A workspace that runs commands, with each kind of stage."""
    work.overlay = overlay
    return work
