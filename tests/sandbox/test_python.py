import socket

import pytest

from libos import limits
from libos.errors import BadInput, SandboxError
from libos.sandbox import build

pytestmark = pytest.mark.slow


def test_a_run_returns_both_streams_and_names_its_build(run, capfd):
    digest = build.digest_of(build.ensure_built())
    capfd.readouterr()
    result = run("import sys\nprint('é☃', __name__)\nsys.stderr.buffer.write(b'\\xff!')")
    assert result == (True, "é☃ __main__\n", "\ufffd!", None, digest)
    assert capfd.readouterr() == ("", "")


def test_each_run_starts_afresh(printed):
    source = "import json\nprint(hasattr(json, 'marker'))\njson.marker = 1"
    assert printed(source) == printed(source) == "False\n"


def test_the_standard_library_works(printed):
    source = """
import ast, collections, csv, dataclasses, datetime, decimal, email.parser, gzip, hashlib, io
import json, pickle, re, sqlite3, statistics, tomllib, unicodedata, zipfile, zlib
import xml.etree.ElementTree as xml

@dataclasses.dataclass
class Point:
    x: int

print(pickle.loads(pickle.dumps(Point(1))), decimal.Decimal("0.1") * 3, statistics.mean([1, 3]))
print(gzip.decompress(gzip.compress(b"a")), hashlib.sha256(b"").hexdigest()[:4])
print("日本".encode("shift_jis"), "é".encode("cp1252"), "é".encode("idna"), "\\N{SNOWMAN}")
print(datetime.datetime.strptime("2020-02", "%Y-%m").month, xml.fromstring("<a>b</a>").text)
print(sqlite3.connect(":memory:").execute("select 1 + 1").fetchone(), len(str(7**4000)))
"""
    assert printed(source).splitlines() == [
        "Point(x=1) 0.3 2",
        "b'a' e3b0",
        r"b'\x93\xfa\x96{' b'\xe9' b'xn--9ca' ☃",
        "2 b",
        "(2,) 3381",
    ]


def test_confined_from_files_variables_and_input(run, printed, tmp_path, monkeypatch):
    monkeypatch.setenv("MARKER", "1")
    (tmp_path / "file").write_text("marker")
    monkeypatch.chdir(tmp_path)
    assert printed("import os, sys\nprint(dict(os.environ), repr(sys.stdin.read()))") == "{} ''\n"
    for attempt in (
        f"open({str(tmp_path / 'file')!r})",
        "open('file')",
        "open('new', 'w')",
        "import os; os.listdir('/')",
    ):
        assert "FileNotFoundError" in run(attempt).error
    assert "OSError" in run("import subprocess; subprocess.run(['true'])").error
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_confined_from_the_network(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        usual = run(f"import urllib.request as r; r.urlopen('http://127.0.0.1:{address[1]}')")
        direct = run(f"import _socket; _socket.socket().connect({address})")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "the sandbox has no network" in usual.error
    assert "wasi:sockets/tcp-create-socket is not available" in direct.error


def test_a_traceback_shows_only_the_code_that_was_given(run):
    source = """import json
print('before')
def parse():
    return json.loads('{')
try:
    parse()
except ValueError as error:
    raise KeyError('outer') from error
"""
    result = run(source)
    assert (result.ok, result.stdout) == (False, "before\n")
    assert [line for line in result.error.splitlines() if "File " in line] == [
        '  File "<code>", line 6, in <module>',
        '  File "<code>", line 4, in parse',
        '  File "<code>", line 8, in <module>',
    ]
    assert "    return json.loads('{')" in result.error
    assert result.error.endswith("KeyError: 'outer'")


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("", None),
        ("import sys; sys.exit(0)", None),
        ("exit()", None),
        ("import sys; sys.stdout.close()", None),
        ("import os; os._exit(0)", None),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("import os; os._exit(3)", "os._exit"),
        ("import os; os.abort()", "crashed"),
        ("x = (", "SyntaxError"),
        ("\0", "null bytes"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("raise ValueError('\ud800')", r"ValueError: \ud800"),
        ("import numpy", "No module named 'numpy'"),
        ("def f(): f()\nf()", "RecursionError"),
    ],
)
def test_endings(run, source, error):
    result = run(source)
    assert result.ok == (error is None)
    assert result.error is None if error is None else error in result.error


def test_a_long_error_is_cut_in_the_middle(run):
    error = run("raise ValueError('a' * 10**6 + 'end')").error
    assert error.startswith("Traceback")
    assert error.endswith("end")
    assert len(error) < 21_000


@pytest.mark.parametrize(
    "loop",
    [
        "while True: pass",
        "while True:\n  try:\n    while True: pass\n  except BaseException: pass",
        "import re; re.match('(a+)+$', 'a' * 64 + 'b')",
        "7 ** 10**8",
        "import time\nwhile True: time.sleep(1000)",
    ],
)
def test_the_time_limit_ends_any_loop_and_keeps_the_output(run, printed, loop):
    result = run(f"print('before', end='')\n{loop}", timeout=0.3)
    assert (result.ok, result.stdout) == (False, "before")
    assert "time limit of 0.3 s" in result.error
    assert printed("print(1)") == "1\n"


@pytest.mark.parametrize(
    "source", ["x = bytearray(200 * 2**20)", "x = []\nwhile True: x.append([len(x)])"]
)
def test_the_memory_limit(run, source):
    result = run(f"print('before')\n{source}", memory=96 * limits.MIB)
    assert (result.ok, result.stdout) == (False, "before\n")
    assert "memory limit of 96 MiB" in result.error


def test_memory_under_the_limit_can_be_used(printed):
    assert printed("print(len(bytearray(200 * 2**20)))") == f"{200 * 2**20}\n"


def test_too_little_memory_to_start_in(run, printed):
    with pytest.raises(SandboxError, match="64 MiB"):
        run("", memory=limits.MIB)
    assert printed("print(1)", memory=64 * limits.MIB) == "1\n"


@pytest.mark.parametrize(
    "source",
    [
        "print('a' * 1001, end='')",
        "while True: print('a' * 7, end='')",
        "import os\nwhile True: os.write(1, b'a' * 10**7)",
        "import libos\nprint('a' * 1001)\nlibos.ask('never asked')",
    ],
)
def test_the_output_limit(run, printed, source):
    result = run(source, output=1000)
    assert result.stdout == "a" * 1000
    assert "output limit of 1,000 bytes" in result.error
    assert printed("print('b' * 999)", output=1000) == "b" * 999 + "\n"


def test_the_output_limit_covers_stderr(run):
    result = run("import sys\nwhile True: sys.stderr.write('a')", output=10)
    assert result.stderr == "a" * 10
    assert "output limit" in result.error


def test_many_lines_all_arrive(printed):
    assert printed("for i in range(100_000): print(i)").split() == list(map(str, range(100_000)))


@pytest.mark.parametrize(
    "source",
    [
        "import sys; sys.setrecursionlimit(10**8)\ndef f(x): return list(map(f, [x]))\nf(0)",
        "import json; json.loads('[' * 10**6)",
        "x = []\nfor _ in range(10**6): x = [x]\nrepr(x)",
    ],
)
def test_recursion_in_c_ends_only_the_guest(run, source):
    error = run(source).error
    assert "stack limit" in error or "RecursionError" in error


@pytest.mark.parametrize("option", [{"timeout": float("nan")}, {"memory": -1}, {"now_ms": -1}])
def test_a_limit_that_makes_no_sense_is_refused(guest, option):
    with pytest.raises(BadInput):
        guest("", **option)


RANDOM = """
import os, random, secrets, tempfile, uuid
print(random.random(), random.Random().random(), random.SystemRandom().random())
print(os.urandom(5000)[-16:].hex(), uuid.uuid4(), secrets.token_hex())
random.seed()
print(random.random())
"""


def test_the_same_inputs_give_the_same_output(printed):
    source = RANDOM + (
        "import datetime, time\n"
        "print(time.time(), time.perf_counter(), time.process_time(), datetime.datetime.now())\n"
        "print(set('abcdefgh'), {object() for _ in range(5)}, hash('a'))"
    )
    assert printed(source) == printed(source)


def test_another_seed_changes_every_random_value(printed):
    assert not set(printed(RANDOM, seed=b"a").split()) & set(printed(RANDOM, seed=b"b").split())


def test_the_clock_starts_at_the_given_time_and_sleep_moves_it(printed):
    source = """
import datetime, time
print(datetime.datetime.now(datetime.UTC).isoformat())
time.sleep(86400)
print(datetime.date.today())
end = time.monotonic() + 1
while time.monotonic() < end: pass
"""
    assert printed(source, now_ms=1500).split() == [
        "1970-01-01T00:00:01.500000+00:00",
        "1970-01-02",
    ]
