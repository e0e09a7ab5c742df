import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from libos import limits

pytestmark = pytest.mark.slow

ASK = "import libos; print(libos.ask(''))"
SPIN = "import libos\nprint('before')\nlibos.ask('')\nwhile True: pass"
PRELUDE = """
import os, signal, threading
from libos.sandbox.python import Guest
def run(source, syscall=None, **options):
    return Guest(source, syscall, seed=b"", now_ms=0, **options).run()
run("")
"""


def in_another_interpreter(script):
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", PRELUDE + script],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


def test_many_guests_at_once_each_call_back_on_their_own_thread(printed):
    def one(_):
        return printed(ASK, lambda *_: threading.get_ident()) == f"{threading.get_ident()}\n"

    with ThreadPoolExecutor(3 * limits.CODE_SLOTS) as pool:
        assert all(pool.map(one, range(200)))


def test_stop_ends_one_guest_and_not_its_neighbour(guest):
    started = threading.Barrier(3)
    first, second = (guest(SPIN, lambda *_: started.wait(), timeout=200) for _ in range(2))
    with ThreadPoolExecutor() as pool:
        stopped, running = pool.submit(first.run), pool.submit(second.run)
        started.wait()
        time.sleep(0.05)
        first.stop()
        result = stopped.result(20)
        time.sleep(0.05)
        survived = not running.done()
        second.stop()
    assert survived
    assert (result.ok, result.stdout) == (False, "before\n")
    assert "stopped" in result.error


def test_no_call_follows_a_stop(guest):
    calls = []
    stopping = guest(f"{ASK}\n{ASK}", lambda *_: calls.append(stopping.stop()))
    assert "stopped" in stopping.run().error
    assert len(calls) == 1


def test_a_guest_waits_for_a_slot_off_the_clock_and_can_be_stopped_there(guest, monkeypatch):
    monkeypatch.setattr(limits, "CODE_SLOTS", 1)
    started = threading.Event()
    hog = guest(SPIN, lambda *_: started.set(), timeout=200)
    patient, impatient = guest("print(1)", timeout=0.5), guest("print(1)")
    with ThreadPoolExecutor() as pool:
        pool.submit(hog.run)
        started.wait()
        time.sleep(0.2)
        waiting, leaving = pool.submit(patient.run), pool.submit(impatient.run)
        time.sleep(0.6)
        waited = not waiting.done() and not leaving.done()
        impatient.stop()
        left = leaving.result(20)
        hog.stop()
    assert waited
    assert left.stdout == ""
    assert "stopped" in left.error
    assert waiting.result().stdout == "1\n"


def test_time_in_a_call_counts_unless_the_guest_is_paused(guest, run):
    def wait_for_a_person(name, args):
        with paused.paused():
            time.sleep(0.6)

    paused = guest(ASK, wait_for_a_person, timeout=0.5)
    assert paused.run().ok
    assert "time limit" in run(ASK, lambda *_: time.sleep(0.6), timeout=0.5).error


def test_guests_nest_deeper_than_there_are_slots_on_any_thread(printed):
    def nest(depth):
        if not depth:
            return "bottom"
        with ThreadPoolExecutor() as pool:
            return pool.submit(printed, ASK, lambda *_: nest(depth - 1)).result().strip()

    assert nest(limits.CODE_SLOTS + 2) == "bottom"


def test_runs_leave_no_threads_or_descriptors_behind():
    # Counted during a run: between runs, the next instance opens its streams at any moment.
    script = """
def count(*_):
    print(threading.active_count(), len(os.listdir("/dev/fd")))
for times in (1, 25):  # wasmtime opens a few descriptors once, at the first output
    for source in ["print(1)", "1 / 0", "import os; os.abort()"] * times:
        run(source)
        run(source, memory=2**27)
    run("while 1: 0", timeout=0.01)
    run("import libos; libos.ask('')", count)
"""
    before, after = in_another_interpreter(script).splitlines()
    assert before == after


def test_an_instance_made_ahead_serves_one_run_under_that_runs_own_limit(run, printed):
    source = "import sys; print(hasattr(sys, 'seen')); sys.seen = bytearray(2**27)"
    for _ in range(3):
        assert printed(source) == "False\n"
        assert "MemoryError" in run(source, memory=2**27).error


def test_a_fork_while_the_next_instance_is_made_harms_neither_side():
    script = """
for _ in range(20):
    assert run("print(1)").stdout == "1\\n"
    if not os.fork():
        signal.alarm(30)
        os._exit(run("print(2)").stdout != "2\\n")
    print(os.wait()[1], end="")
"""
    assert in_another_interpreter(script) == "0" * 20


def test_limits_hold_on_both_sides_of_a_fork():
    script = """
def both():
    return run("print(1)").stdout == "1\\n" and "time limit" in run("while 1: 0", timeout=0.1).error
if not os.fork():
    os._exit(0 if both() else 1)
print(both(), os.wait()[1])
"""
    assert in_another_interpreter(script) == "True 0\n"


def test_a_run_does_not_go_on_in_a_child_forked_during_it():
    script = """
from libos.errors import SandboxError
try:
    result = run("import libos; libos.ask(''); print(1)", lambda *_: os.fork())
except SandboxError:
    os._exit(7)
print(result.stdout.strip(), os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert in_another_interpreter(script) == "1 7\n"


def test_ctrl_c_interrupts_a_run_on_the_main_thread():
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
for loop in ["pass", "time.time()", "libos.ask('')"] * 3:
    try:
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        run(f"import libos, time\\nwhile True: {loop}", lambda *_: None)
    except KeyboardInterrupt:
        print(run("print(1)").stdout, end="")
"""
    assert in_another_interpreter(script) == "1\n" * 9
