"""Marks for tests that need a program. With CI=true a missing one is a failure, never a skip."""

import os
import pwd
import shutil

import pytest

from libos.errors import SandboxError
from libos.sandbox.container import probe
from libos.sandbox.container.spec import Sandbox


def _needs(lack):
    return pytest.mark.skipif(bool(lack) and os.environ.get("CI") != "true", reason=lack or "")


def _bubblewrap_lack():
    try:
        probe.check(Sandbox())
    except SandboxError as error:
        return str(error)
    return None


def needs_program(name):
    return _needs(None if shutil.which(name) else f"{name} is not installed: run .ci/packages")


def needs_file(path):
    return _needs(None if os.path.exists(path) else f"{path} is missing: run .ci/packages")


def needs_user(name):
    known = any(entry.pw_name == name for entry in pwd.getpwall())
    return _needs(None if known else f"there is no user {name}: run .ci/packages")


needs_bubblewrap = _needs(_bubblewrap_lack())
needs_podman = needs_program("podman")
