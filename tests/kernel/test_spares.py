"""A sandbox that was made ready is no different from one made on demand, and in nobody's way."""

import glob
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import libos
from libos import limits
from libos.kernel import spares
from libos.sandbox.container import hostfs, probe
from libos.sandbox.container.spec import Sandbox
from tests.memory.folders import shell
from tests.needs import needs_bubblewrap, needs_program
from tests.stores import own_folder, stored

pytestmark = [needs_bubblewrap, pytest.mark.slow]
ANY = [{"op": ["fs.read", "fs.write"], "target": "**"}, {"op": "exec", "target": "*"}]
MARKER = "marker-5a4e"
POLICY = "default: permit\nrules: [{id: keys, effect: deny, op: fs.read, target: '**/*.key'}]"


@pytest.fixture
def kernel(open_kernel, write, tmp_path_factory):
    if not probe.overlay_works(Sandbox(), tmp_path_factory.getbasetemp()):
        pytest.skip("this host has no unprivileged overlay")
    write("a", "a")
    write(".gitignore", "deps")
    write("deps/b", "b")
    return open_kernel(libos.Policy.parse(POLICY))


@pytest.fixture
def attach(kernel, folder):
    return lambda grants=ANY, **more: kernel.attach("a", grants=grants, workspace=folder, **more)


@pytest.fixture
def waiting(until):
    """The folders of the spares, once a shell waits in each."""

    def has_shell(site):
        init = site.ready._vacant._init
        return Path(f"/proc/{init}/task/{init}/children").read_text()

    def waiting():
        keeper = spares._keeper
        until(lambda: not (keeper.due or keeper.busy) and all(map(has_shell, keeper.stock)))
        return {site._own.name for site in keeper.stock}

    return waiting


def run(proc, line="true", **more):
    """What it printed, and the name of the folder that it ran in."""
    ran = proc.sync(proc.exec(f"{line}; cat /proc/self/mountinfo >&2", **more))
    return ran.stdout, re.search(r"/stages/(\w+)/", ran.stderr)[1]


def stages(home):
    return os.listdir(own_folder(home) / "stages")


def test_each_command_gets_an_untouched_spare_and_the_same_world_as_without(attach, waiting, home):
    look = "ls -A . /tmp ~ /dev/shm /proc/self/fd; env; umask; ulimit -a; echo $$; cat"
    litter = "touch /tmp/x ~/x /dev/shm/x; sleep 30 & true"
    with attach() as proc:
        cold, first = run(proc, f"{look}; {litter}", stdin="in")
        used = {first}
        for _ in range(3):
            ready = waiting()
            warm, where = run(proc, f"{look}; {litter}", stdin="in")
            assert (warm, where in ready - used) == (cold, True)
            used.add(where)
    assert stages(home) == []


def test_a_spare_follows_the_branch_and_its_new_folders_can_be_renamed(attach, waiting):
    with attach() as proc:
        run(proc, "mkdir d; echo 1 > d/one")
        waiting()
        proc.sync(proc.fs.write("d/two", "2"))
        ready = waiting()
        assert run(proc, "perl -e 'r''ename(q(d), q(e)) or die'; cat e/*") == ("1\n2", *ready)
        assert proc.sync(proc.fs.list("e")) == ["one", "two"]


def test_live_files_are_as_they_are_now(attach, waiting, write):
    with attach() as proc:
        run(proc)
        ready = waiting()
        write("deps/b", "later")
        assert run(proc, "cat deps/b; echo ! >> deps/b") == ("later", *ready)
        assert waiting()
        write("deps/new.key", MARKER)
        assert run(proc, "cat deps/*")[0] == "later!\n"


@needs_program("git")
def test_the_index_in_which_hidden_files_are_marked_is_the_present_one(
    kernel, open_kernel, folder, waiting, write
):
    write("x.key", MARKER)
    shell("git init -q; git add x.key")
    exposing = open_kernel(libos.Policy.parse(f"{POLICY}\ndisable: [baseline-git-objects]"))
    with exposing.attach("a", grants=ANY, workspace=folder) as proc:
        run(proc)
        assert waiting()
        shell("git add a")
        assert run(proc, "git ls-files -t")[0] == "H a\nS x.key\n"


@needs_program("git")
def test_git_objects_go_and_come_back_as_a_hidden_file_is_tracked(attach, waiting, write):
    write("x.key", MARKER)
    shell("git init -q; git add a")
    with attach() as proc:
        run(proc)
        ready = waiting()
        shown, where = run(proc, "git show :a")
        assert shown == "a" and where in ready
        assert waiting()
        shell("git add x.key")
        assert run(proc, "git show :x.key; git show :a")[0] == ""
        assert waiting()
        shell("git rm -q --cached x.key")
        assert run(proc, "git show :a")[0] == "a"


def test_a_revoked_grant_and_a_lower_limit_hold_for_the_next_command(attach, kernel, waiting):
    with attach() as proc:
        run(proc)
        assert waiting()
        assert run(proc, "ulimit -f", disk="1MiB")[0] == "1024\n"
        assert waiting()
        kernel.revoke("a", "g1")
        assert run(proc, "ls -A", disk="1MiB")[0] == ""


def test_host_files_that_were_replaced_are_shown_and_hidden_anew(attach, waiting, tmp_path_factory):
    top = tmp_path_factory.mktemp("host")

    def save(path, text):
        (top / "draft").write_text(text)
        (top / "draft").replace(path)

    (top / "folder").mkdir()
    for name in ("shown", "folder/token"):
        save(top / name, "old-and-long-enough")
    secrets = {"TOKEN": {"file": str(top / "folder/token"), "hosts": ["api.example.com"]}}
    with attach(expose=[top / "shown", top / "folder"], secrets=secrets) as proc:
        run(proc)
        for name, text in (("shown", "new"), ("folder/token", MARKER)):
            assert waiting()
            save(top / name, text)
            assert run(proc, f"cat {top}/shown {top}/folder/token")[0] == "new"


@needs_program("gcc")
def test_nothing_of_the_agents_runs_in_a_spare(attach, waiting, write, monkeypatch, folder):
    write("hook.c", '__attribute__((constructor)) void f() { creat("/tmp/ran", 0600); }')
    shell("gcc -w -std=c89 -shared -o hook.so hook.c")
    monkeypatch.setenv("LD_PRELOAD", str(folder / "hook.so"))
    with attach(env=["LD_PRELOAD"]) as proc:
        run(proc)
        ready = waiting()
        assert not (spares._keeper.stock[0]._scratch / "tmp/ran").exists()
        assert run(proc, "ls /tmp/ran") == ("/tmp/ran\n", *ready)


def test_gc_and_erasure_take_a_spare_away(attach, waiting, open_kernel, home):
    with attach() as proc:
        run(proc, f"mkdir d; echo {MARKER[:3]}''{MARKER[3:]} > d/f")
        ready = waiting()
        assert ready == {*stages(home)}
        open_kernel().gc(erasing=True)
        assert (stages(home), [*own_folder(home).glob("layers/*/*")]) == ([], [])
        printed, where = run(proc, "cat a d/f | wc -c")
        assert (printed, where in ready) == (f"{len(MARKER) + 2}\n", False)
    open_kernel().erase("a", yes=True)
    assert MARKER.encode() not in stored(home)


def test_spares_are_bounded_in_number_weight_and_age(kernel, attach, waiting, until, monkeypatch):
    monkeypatch.setattr(limits, "SPARES", 2)
    monkeypatch.setattr(limits, "SPARE_WEIGHT", 5)
    monkeypatch.setattr(hostfs, "RESCAN_SECONDS", 0.1)
    with attach() as proc:
        run(proc, "touch 1 2 3 4 5 6")
        assert not waiting()
    for name in "xyz":
        run(kernel.attach(name, grants=ANY))
    assert len(waiting()) == 2
    monkeypatch.setattr(limits, "SPARE_SECONDS", 0)
    until(lambda: not spares._keeper.stock)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_keeps_no_command_from_the_end_of_its_input(attach, waiting):
    with attach() as proc:
        run(proc)
        assert waiting()
        if not (child := os.fork()):
            time.sleep(30)
            os._exit(0)
        try:
            assert run(proc, "cat", stdin="all", timeout=10)[0] == "all"
        finally:
            os.kill(child, 9)
            os.waitpid(child, 0)


ENDING = f"""
import libos, os, sys, time
from libos.kernel.spares import _keeper
proc = libos.Kernel().attach("a", grants={ANY}, workspace=".")
proc.sync(proc.exec("true"))
while not _keeper.stock:
    time.sleep(0.005)
print(_keeper.stock[0].ready._vacant._init, flush=True)
sys.argv[1] == "exit" or os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("how", ["exit", "kill"])
def test_spares_end_with_their_os_process_and_leave_nothing(kernel, until, home, how):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    child = subprocess.Popen([sys.executable, "-c", ENDING, how], **pipes)
    init, said = child.communicate(timeout=30)
    assert (child.returncode, said) == (0 if how == "exit" else -9, "")
    until(lambda: not os.path.exists(f"/proc/{int(init)}/root"))
    until(lambda: not (stages(home) or glob.glob(f"/sys/fs/cgroup/pids/libos-{child.pid}-*")))


MOUNTING = f"""
import libos, subprocess, sys, time
from libos.kernel.spares import _keeper
top = sys.argv[1]
with libos.Kernel().attach("a", grants={ANY}, expose=[top]) as proc:
    proc.sync(proc.exec("true"))
    while not _keeper.stock:
        time.sleep(0.005)
    time.sleep(0.1)
    subprocess.check_call(f"mount -t tmpfs none {{top}}/disk; echo new >{{top}}/disk/f", shell=True)
    print(proc.sync(proc.exec(f"cd {{top}}/disk; echo more >> f; cat f")).stdout, end="")
"""


@pytest.mark.skipif(os.getuid() != 0, reason="only root can mount")
def test_a_disk_that_the_host_mounts_meanwhile_is_shown_read_only(folder):
    (folder / "disk").mkdir()
    command = ["unshare", "--mount", sys.executable, "-c", MOUNTING, folder]
    assert subprocess.check_output(command, text=True) == "new\n"
