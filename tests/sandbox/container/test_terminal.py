import os
import select
import termios

import pytest


@pytest.fixture
def terminal():
    master, slave = os.openpty()
    termios.tcsetwinsize(master, (30, 100))
    yield master, slave
    os.close(master)
    os.close(slave)


def expect(master, text):
    seen = b""
    while text not in seen:
        assert select.select([master], [], [], 20)[0], seen
        seen += os.read(master, 4096)


def test_a_shell_has_a_terminal_of_its_own(host, terminal):
    master, slave = terminal
    modes = termios.tcgetattr(slave)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    shell = ["bash", "--norc", "--noediting"]
    process = host.start(shell, inherit=True, env={"PS1": "ready>"}, streams=streams)
    try:
        expect(master, b"ready>")
        assert not termios.tcgetattr(slave)[3] & termios.ICANON
        for rows in (30, 40):
            termios.tcsetwinsize(master, (rows, 100))
            wait = f'until [ "$(stty size)" = "{rows} 100" ]; do sleep 0.02; done; echo $((6*7))x\n'
            os.write(master, wait.encode())
            expect(master, b"42x")
        os.write(master, b"sh -c 'echo $((6*7))y; exec sleep 30'\n")
        expect(master, b"42y")
        os.write(master, b"\x1a")
        expect(master, b"Stopped")
        os.write(master, b"kill -9 %1; wait; sh -c 'echo $((6*7))z; exec sleep 30'\n")
        expect(master, b"42z")
        os.write(master, b"\x03")
        expect(master, b"ready>")
        os.write(master, b"exit\n")
        ended = host.result(process)
    finally:
        process.kill()
        if select.select([master], [], [], 0)[0]:
            print(os.read(master, 4096))  # for a failure's report
    assert ended.exit_code == 130
    assert b"42x" in ended.stdout
    assert termios.tcgetattr(slave) == modes


def test_piped_input_with_output_on_a_terminal(host, terminal):
    master, slave = terminal
    process = host.start("cat; echo end", inherit=True, streams={"stdout": slave, "stderr": slave})
    expect(master, b"end\r\n")
    assert host.result(process)[:2] == (0, b"end\n")
