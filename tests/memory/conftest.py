import os
import stat

import pytest

from libos.audit.store import Store
from libos.memory.apply import apply
from libos.memory.branch import Branch
from libos.memory.changes import diff
from libos.memory.snapshot import snapshot


class Workspace:
    """A real folder and a store."""

    def __init__(self, store, folder):
        self.store, self.folder = store, folder
        folder.mkdir()

    def __truediv__(self, path):
        return self.folder / path

    def fill(self, files):
        for path, text in files.items():
            (self / path).parent.mkdir(parents=True, exist_ok=True)
            (self / path).write_text(text)

    def start(self, files=None, hide=()):
        self.fill(files or {})
        self.base = snapshot(self.store, self.folder, lambda path, is_folder: path in hide)
        return Branch(self.store, self.folder, self.base)

    def diff(self, branch):
        return diff(self.store, self.folder, self.base, branch.tree)

    def apply(self, branch):
        return apply(self.store, self.folder, self.diff(branch))

    def state(self):
        """Every real path, with its mode and its content or target."""
        state = {}
        for above, folders, files in os.walk(self.folder):
            for path in (self.folder / above / name for name in folders + files):
                mode = path.lstat().st_mode
                data = os.readlink(path) if stat.S_ISLNK(mode) else None
                data = path.read_bytes() if stat.S_ISREG(mode) else data
                state[str(path.relative_to(self.folder))] = (stat.filemode(mode), data)
        return state

    def stored(self):
        """The bytes of every file in the store."""
        self.store.close()
        return b"".join(p.read_bytes() for p in self.store.home.rglob("*") if p.is_file())


@pytest.fixture
def store(home):
    mask = os.umask(0o022)
    store = Store(home)
    yield store
    store.close()
    os.umask(mask)


@pytest.fixture
def workspace(store, tmp_path_factory):
    return lambda: Workspace(store, tmp_path_factory.mktemp("user") / "work")


@pytest.fixture
def work(workspace):
    return workspace()
