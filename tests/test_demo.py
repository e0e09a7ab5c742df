import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import libos
from tests.cli.shell import Terminal, environment

pytestmark = pytest.mark.slow
DEMO = Path(__file__).parents[1] / "examples/demo/demo.py"


def demo(*args, status=0, **variables):
    done = subprocess.run(
        [sys.executable, DEMO, *args],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment(**variables),
        text=True,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def listing(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in folder.rglob("*")}


def test_the_demo_surveys_this_repository_with_one_denial_and_one_approval():
    printed = demo()
    commands = re.findall(r"^\$ agentctl (audit \w+|\w+)", printed, re.M)
    assert {"run", "approve", "resume", "audit verify", "replay", "fork"} <= set(commands)
    assert "Longest Python functions" in printed
    assert printed.count("*** Announcement") == 1
    with libos.Kernel() as kernel:
        source, fork = kernel.ps(all=True)
        assert (source.state, fork.state, fork.parent) == ("done", "done", source.pid)
        held = [(s.verdict, s.target) for s in kernel.log(source.pid) if s.verdict != "permit"]
    assert held == [("deny", ".env"), ("defer", "announce")]


def test_odd_files_are_counted_rightly_and_left_alone(tmp_path, home):
    folder, scratch = tmp_path / "a földer", tmp_path / "scratch"
    scratch.mkdir()
    files = {
        "src/ok.py": b"def f():\n    pass  # TODO\n",
        "src/broken.py": b"def (",
        "survey.md/taken": b"",
        "a|b\n\x1b[2J.txt": b"caf\xe9\r\n",
        "one.bin": b"\0\xff",
        "two.bin": b"\0\xff",
        ".env": b"marker-of-the-secret",
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    for name, target in {"loop": "loop", "dangling": "gone", "up": "..", "again": "src"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    if sys.platform == "linux":
        (folder / os.fsdecode(b"\xff")).touch()
    before = listing(folder)
    printed = demo(folder, LIBOS_HOME="", TMPDIR=str(scratch))
    assert "Read 6 files: 4 lines and 41 bytes. The report is survey1.md." in printed
    for row in ("| src/ok.py:1 f | 2 |", "| src/ok.py | 1 |", "| one.bin = two.bin | 2 |"):
        assert row in printed
    assert "marker-of-the-secret" not in printed
    assert "\x1b" not in printed
    assert listing(folder) == before
    assert listing(scratch) == {}


def test_a_large_folder_is_surveyed_up_to_a_limit_that_is_stated(tmp_path):
    for number in range(3100):
        (tmp_path / f"{number}.txt").write_text("line\n")
    assert "with 101 more files and folders in sight" in demo(tmp_path)


def test_at_a_terminal_the_person_decides_even_on_an_empty_folder(tmp_path):
    with Terminal(sys.executable, DEMO, tmp_path) as terminal:
        terminal.reply("[yes/no/remember]", "no\n")
        assert terminal.status() == 0
    assert "Read 0 files" in terminal.text
    assert "was not announced" in terminal.text
    assert "*** Announcement" not in terminal.text


def test_a_missing_folder_is_bad_input(tmp_path):
    assert "is not a folder" in demo(tmp_path / "missing", status=2)
