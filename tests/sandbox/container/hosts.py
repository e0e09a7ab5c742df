"""Users to run sandboxes as, and an OCI image made from this machine's own programs."""

import os
import pickle
import pwd
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import time
from pathlib import Path

import libos
from libos.mounts import Mount

HERE = Path(__file__).parent
PROGRAMS = "sh bash cat ls sleep head mkdir chmod rm grep env stty touch id"


def image_archive(folder):
    """A root file system for `podman import`, with a shell and no Python."""
    programs = {f"bin/{name}": shutil.which(name) for name in PROGRAMS.split()}
    linked = subprocess.check_output(["ldd", *programs.values()], text=True)
    libraries = {path[1:]: path for path in re.findall(r"(/\S+) \(0x", linked)}
    with tarfile.open(folder / "image.tar", "w", dereference=True) as archive:
        for name, path in (programs | libraries).items():
            archive.add(path, name)
    return folder / "image.tar"


def public_python(folder):
    """A copy of this Python and of libos, since either may lie in a home that others can't read."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    unneeded = shutil.ignore_patterns("site-packages", "test", "config-*", "idlelib", "*.opt-*")
    shutil.copytree(stdlib, folder / stdlib.relative_to(sys.base_prefix), ignore=unneeded)
    for library in Path(sys.base_prefix, "lib").glob("libpython*.so.*"):
        shutil.copy(library, folder / "lib")
    shutil.copytree(Path(libos.__file__).parent, folder / "libos")
    shutil.copy(HERE / "driver.py", folder)
    (folder / "bin").mkdir()
    return Path(shutil.copy(os.path.realpath(sys.executable), folder / "bin/python"))


class User:
    """The one who runs the tests, or with a name, an ordinary one."""

    def __init__(self, folder, name=None):
        self.entry = pwd.getpwnam(name) if name else pwd.getpwuid(os.getuid())
        self.env = dict(os.environ)
        self.become = {}
        self.driver = [sys.executable, HERE / "driver.py"]
        if name:
            (folder / "home/run").mkdir(parents=True)
            self.own(folder / "home")
            self.driver = [public_python(folder / "python"), folder / "python/driver.py"]
            self.become = {"user": name, "group": self.entry.pw_gid, "extra_groups": []}
            self.env = {
                "PATH": "/usr/bin:/bin:/usr/sbin",
                "HOME": str(folder / "home"),
                "XDG_RUNTIME_DIR": str(folder / "home/run"),
                "LD_LIBRARY_PATH": str(folder / "python/lib"),
            }

    def own(self, folder):
        for path in (folder, *folder.rglob("*")):
            os.lchown(path, self.entry.pw_uid, self.entry.pw_gid)

    def popen(self, argv, **options):
        return subprocess.Popen(argv, cwd="/", env=self.env, **self.become, **options)

    def podman(self, *words):
        process = self.popen(["podman", *words], stdout=subprocess.PIPE, text=True)
        printed = process.communicate()[0]
        assert process.returncode == 0
        return printed


class Host:
    """One user, one back end and a folder, whose `copy` appears in the sandbox at `project`."""

    def __init__(self, user, sandbox, folder):
        self.user, self.sandbox, self.folder = user, sandbox, folder
        self.project, self.copy = folder / "project", folder / "store/copy"
        self.request = folder / "store/request"
        self.copy.mkdir(parents=True)

    def start(self, script, *, streams=None, **fields):
        fields = {
            "argv": ["bash", "-c", script] if isinstance(script, str) else script,
            "cwd": self.project,
            "mounts": [Mount(self.project, self.copy, True)],
            "masked": [self.folder / "store"],
            "sandbox": self.sandbox,
            **fields,
        }
        self.request.write_bytes(pickle.dumps(fields))
        self.user.own(self.folder)
        streams = {"stdin": subprocess.DEVNULL, **(streams or {})}
        return self.user.popen([*self.user.driver, self.request], **streams)

    def result(self, process):
        assert process.wait(60) == 0
        result = pickle.loads(Path(f"{self.request}.result").read_bytes())
        if isinstance(result, Exception):
            raise result
        return result

    def run(self, script, **fields):
        return self.result(self.start(script, **fields))


def processes_with(marker):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path.parent.name] * (marker.encode() in path.read_bytes())
        except OSError:
            continue
    return found


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
