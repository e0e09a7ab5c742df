"""A pty between the command and the user's terminal, which the command never holds."""

import contextlib
import os
import termios
import tty
from contextlib import ExitStack


class Terminal:
    def __init__(self, interactive: bool, stack: ExitStack) -> None:
        self.master, self.slave = os.openpty()
        stack.callback(os.close, self.master)
        stack.callback(os.close, self.slave)
        self._size = (-1, -1)
        self.resized()
        modes = termios.tcgetattr(1)
        if interactive:
            stack.callback(_restore, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)
        else:  # the user's terminal still turns newlines into returns
            modes[tty.OFLAG] &= ~termios.OPOST
        termios.tcsetattr(self.slave, termios.TCSANOW, modes)

    def resized(self) -> bool:
        """Copy the window's size. This is polled, as only the main thread can take SIGWINCH."""
        before = self._size
        with contextlib.suppress(termios.error):  # the terminal has hung up
            self._size = termios.tcgetwinsize(1)
        if self._size != before:
            termios.tcsetwinsize(self.master, self._size)
        return self._size != before


def _restore(modes: list[int | list[bytes | int]]) -> None:
    # Unread input goes too, or the user's shell would get the terminal's replies to the command.
    with contextlib.suppress(termios.error):
        termios.tcsetattr(0, termios.TCSAFLUSH, modes)
