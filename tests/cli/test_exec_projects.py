"""Everyday tools under `agentctl exec`, in a real repository."""

import os
import subprocess
import sys

import pytest

from tests import loopback, origins
from tests.cli.shell import agentctl
from tests.needs import needs_bubblewrap, needs_program

pytestmark = [needs_bubblewrap, needs_program("git"), pytest.mark.slow]
names, serve = loopback.names, loopback.serve
FILES = {
    ".gitignore": ".venv/\nnode_modules/\n__pycache__/\n.pytest_cache/\n*.o\n",
    "Makefile": "hello: src/hello.o\n\t$(CC) -o $@ $^\n",
    "src/hello.c": '#include <stdio.h>\nint main(void) { puts("built"); }\n',
    "test_sum.py": "def test_sum():\n    assert 1 + 1 == 2\n",
    "package.json": '{"name": "project"}\n',
}


@pytest.fixture(autouse=True)
def project(folder, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    (folder / "src").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    outside(f"git init -q && {origins.COMMIT}")


def outside(script):
    return subprocess.check_output(script, shell=True, text=True)


def inside(script, *options, **variables):
    return agentctl("exec", *options, "--", "sh", "-ec", script, **variables).stdout


def test_git_sees_a_clean_tree_commits_and_clones(serve, tmp_path_factory):
    server = serve(tls=True)
    server.routes["*"] = origins.git_remote(tmp_path_factory.mktemp("remote"))
    script = "git status -s; echo x > new; git status -s; git add new; git commit -qm second"
    assert inside(script) == "?? new\n"
    assert outside("git log --format=%s") == "first\n"
    agentctl("apply", "sh")
    assert outside("git log --format=%s; git status -s; git fsck") == "second\nfirst\n"
    agentctl("exec", "--allow-net", server.url, "--apply", "git", "clone", f"{server.url}/repo")
    assert outside("cd repo; cat greeting; git log --format=%s; git status -s") == "hello\nfirst\n"


def test_a_committed_secret_is_not_shown_and_the_user_is_told_why():
    outside(f"echo marker-41c > .env.test; {origins.COMMIT}")
    done = agentctl("exec", "--", "sh", "-c", "git show HEAD:.env.test; true")
    assert done.stdout == "" and "Hidden from it: .git/objects (Git won't work" in done.stderr
    assert "tracks .env.test" in done.stderr and "disable: [baseline-git-objects]" in done.stderr


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize("owner", [":4321", "4321:4321"])
def test_git_commits_in_a_folder_of_another_group_or_user(owner):
    outside(f"chown -R {owner} .")
    assert inside("git commit -q --allow-empty -m second; git log --format=%s") == "second\nfirst\n"


def test_pytest_runs_from_the_venv_on_the_path():
    """libos is installed as a link to this checkout, which the sandbox doesn't see."""
    assert "1 passed" in agentctl("exec", "--apply", "pytest", "-q", "-p", "no:libos").stdout
    assert outside("git status -s --ignored") == ""


def test_pip_installs_into_a_new_venv_that_then_works_outside(serve):
    origins.python_index(server := serve(tls=True))
    script = (
        "python -m venv .venv; "
        f".venv/bin/pip install -q --disable-pip-version-check -i {server.url} tiny"
    )
    inside(script, "--allow-net", f"{server.url}/tiny/**")
    agentctl("apply", "sh", "--ignored")
    use = ".venv/bin/python -c 'import tiny; print(tiny.ANSWER)'"
    assert outside(use) == inside(use) == "42\n"


@needs_program("npm")
def test_npm_installs(serve):
    server = serve(tls="localhost")  # behind a proxy, npm can't verify a bare address
    origins.npm_registry(server, url := f"https://localhost:{server.port}")
    options = "--no-audit --no-update-notifier --fetch-retries 0"
    script = f"npm install {options} --registry {url} tiny >&2"
    use = "node -p 'require(\"tiny\")'"
    assert inside(f"{script}; {use}", "--allow-net", f"{url}/tiny/**") == "42\n"
    agentctl("apply", "sh", "--ignored")
    assert outside(f"{use}; git status -s") == "42\n M package.json\n?? package-lock.json\n"


@needs_program("gcc")
@needs_program("make")
def test_a_c_program_builds():
    assert inside("make -s; ./hello", "--apply") == "built\n"
    assert outside("./hello; ls src") == "built\nhello.c\n"


@pytest.mark.parametrize(("paths", "status"), [("*", 0), ("* .[!.]*", 1)])
def test_removing_everything_is_undone_by_discard(paths, status):
    """Git's own configuration can't be written, so with that the changes are only set aside."""
    state = "find . -type f -exec cksum {} + | sort"
    before = outside(state)
    assert inside(f"rm -rf {paths}; ls", status=status) == ""
    assert "src/hello.c" in agentctl("diff", "sh").stdout
    agentctl("discard", "sh")
    assert agentctl("diff", "sh").stdout == ""
    agentctl("apply", "sh", "--permitted")
    assert outside(state) == before
