import os
import shutil
import subprocess
import sys

import pytest

from tests.needs import needs_bubblewrap, needs_program

pytestmark = needs_bubblewrap


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A home folder, with a PATH that has nothing else of the user's on it."""
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("PATH", f"{os.path.dirname(shutil.which('bwrap'))}:/usr/bin:/bin")
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    for name in ("RUSTUP_HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "user"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    ("entry", "needs", "beside"),
    [
        (".pyenv/shims", [".pyenv/libexec/pyenv", ".pyenv/versions/3/x"], ".pyenv/.netrc"),
        (".rbenv/shims", [".rbenv/versions/3/x"], ".rbenv/vars"),
        (".cargo/bin", [".cargo/bin/rustup", ".rustup/toolchains/x"], ".cargo/credentials.toml"),
        (".nvm/v22/bin", [".nvm/v22/lib/node_modules/npm/x"], ".nvm/v22/etc/npmrc"),
        ("conda/bin", ["conda/conda-meta/history", "conda/lib/x"], "conda/.condarc"),
        ("app/bin", ["app/pyvenv.cfg", "app/lib/x"], "app/settings.py"),
        (".local/bin", [".local/lib/python3.11/x"], ".local/share/keyrings/login"),
        ("bin", ["bin/other"], "bin/.env"),
    ],
)
def test_a_toolchain_works_without_the_secrets_near_it(
    command, user, monkeypatch, entry, needs, beside
):
    tool = "#!/bin/sh\ncd && cat " + " ".join(needs)
    write(user, {f"{entry}/tool": tool, **dict.fromkeys(needs, "+")})
    write(user, dict.fromkeys([beside, ".npmrc", ".ssh/id"], "marker"))
    monkeypatch.setenv("PATH", f"{user / entry}:{user}", prepend=":")
    ended = command(f"tool; grep -rs marker ~; touch ~/{entry}/new").run()
    assert (ended.stdout, ended.exit_code) == (b"+" * len(needs), 1)


def test_a_linked_tool_brings_its_own_environment(command, user, monkeypatch):
    tool = user / ".local/share/uv/tools/tool"
    write(tool, {"bin/tool": f"#!/bin/sh\ncat {tool}/lib/x", "lib/x": "+", "pyvenv.cfg": ""})
    write(user, {".local/bin/other": "", ".local/share/uv/credentials/x": "marker"})
    (user / ".local/bin/tool").symlink_to(tool / "bin/tool")
    monkeypatch.setenv("PATH", str(user / ".local/bin"), prepend=":")
    assert command("tool; grep -rs marker ~").run().stdout == b"+"


def test_a_venv_in_the_workspace_finds_its_python(command, user, project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    ended = command(".venv/bin/python -c 'import ssl, sys; print(sys.prefix)'").run()
    assert ended.stdout.decode() == f"{project}/.venv\n"


def test_a_forged_venv_exposes_nothing(command, user, project, monkeypatch):
    write(user, {"private/bin/python": "marker", "private/lib/x": "marker"})
    write(project, {".venv/pyvenv.cfg": f"home = {user}/private/bin", ".venv/bin/x": ""})
    (project / ".venv/bin/python").symlink_to(user / "private/bin/python")
    (project / "tools").symlink_to(user / "private/bin")
    monkeypatch.setenv("PATH", f"{project}/.venv/bin:{project}/tools", prepend=":")
    assert command("grep -rs marker ~; cat .venv/bin/python tools/python").run().stdout == b""


@pytest.mark.slow
def test_making_a_venv_installs_a_wheel_with_a_private_cache(command, user, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=":")
    ended = command("python -m venv made && mkdir -p $(made/bin/pip cache dir)").run()
    assert ended.exit_code == 0, ended
    assert not list(user.iterdir())


@needs_program("git")
def test_git_commits_as_the_user_and_knows_nothing_else(command, user):
    settings = '[user]\nname = A \\"B\\" C\nemail = a@b.test\n[http]\nextraHeader = marker\n'
    write(user, {".gitconfig": settings})
    script = (
        "git init -q; git commit -q --allow-empty -m x; git log --format=%an/%ae; git config -l"
    )
    printed = command(script).run().stdout
    assert printed.startswith(b'A "B" C/a@b.test\n')
    assert b"marker" not in printed


@needs_program("gcc")
@needs_program("node")
def test_a_compiler_and_node_run_under_the_default_limits(command):
    script = "echo 'int main(){return 0;}' | cc -xc - && ./a.out && node -p '6*7'"
    assert command(script).run().stdout == b"42\n"
