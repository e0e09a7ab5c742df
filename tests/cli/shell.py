"""The real `agentctl`, in a subprocess: with pipes, or at a terminal."""

import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path

AGENTCTL = str(Path(sys.executable).with_name("agentctl"))
PATIENCE = 90
# Between fork and exec, only a program of its own can safely take a controlling terminal.
_LOGIN = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


def environment(**more):
    """With bytecode caches, as an installed libos has."""
    return {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "NO_COLOR": "1", **more}


def agentctl(*args, status=0, **variables):
    done = subprocess.run(
        [AGENTCTL, *map(str, args)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=environment(**variables),
        timeout=PATIENCE,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()  # keeping any "\r"
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr or "--verbose" in args or "LIBOS_LOG" in variables
    return done


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def data(*args, **options):
    return strict_json(agentctl(*args, "--json", **options).stdout)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


class Terminal:
    def __init__(self, *command):
        self.master, slave = os.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-c", _LOGIN, *map(str, command)], stdin=slave, env=environment()
        )
        os.close(slave)
        self.screen, self.seen = b"", 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)

    @property
    def text(self):
        return self.screen.decode().replace("\r\n", "\n")

    def _read(self):
        assert select.select([self.master], [], [], PATIENCE)[0], self.text
        try:
            piece = os.read(self.master, 65536)
        except OSError:  # how Linux says that the other side has closed
            piece = b""
        self.screen += piece
        return piece

    def expect(self, text):
        while (at := self.screen.find(text.encode(), self.seen)) < 0:
            assert self._read(), self.text
        self.seen = at + len(text.encode())

    def type(self, keys):
        os.write(self.master, keys.encode())

    def reply(self, prompt, keys):
        self.expect(prompt)
        self.type(keys)

    def status(self):
        while self._read():
            pass
        assert "Traceback" not in self.text
        return self.process.wait(PATIENCE)
