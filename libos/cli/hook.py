"""One call of Claude Code's hook. It runs before every tool, so it imports next to nothing.

A request is its length on a line, then NUL-separated fields: the version, the policy, the values
of `ENV`, the number of added folders, those, and the event. A reply is `0` and what to print, or
`2` and why the call is blocked.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys

HOOK_SECONDS = 50
HOOK_BYTES = 64 << 20
SOCKET = "hook.sock"
ENV = (
    "HOME",
    "USER",
    "TMPDIR",
    "CLAUDE_CONFIG_DIR",
    "CLAUDE_PROJECT_DIR",
    "CLAUDE_CODE_SESSION_ATTENDED",
    "LIBOS_DATABASE_URL",
)
_SYSTEM = os.environ.get("LIBOS_SYSTEM_POLICY", "")  # a server without it would decide otherwise
VERSION = os.fsencode(f"{os.path.realpath(__file__)} {os.stat(__file__).st_mtime_ns} {_SYSTEM}")


def shortcut(words: list[str]) -> None:
    """Exits, unless there are other options than those of a plain call."""
    pairs = [*zip(words[::2], words[1::2], strict=False)]
    if len(words) % 2 == 0 and all(name in ("--policy", "--add-dir") for name, _ in pairs):
        folders = [value for name, value in pairs if name == "--add-dir"]
        if not os.isatty(0):
            sys.exit(call(dict(pairs).get("--policy"), folders))


def call(policy: str | None, folders: list[str]) -> int:
    """Claude Code takes any status but 2 for consent, so every way out but one gives that."""
    data = b""

    def give_up(*_: object) -> None:
        os._exit(_block(f"It was stopped, or had no answer in {HOOK_SECONDS} seconds.", data))

    try:
        for each in (_signal.SIGALRM, _signal.SIGTERM, _signal.SIGHUP):
            _signal.signal(each, give_up)
        _signal.alarm(HOOK_SECONDS)
        if len(data := sys.stdin.buffer.read(HOOK_BYTES + 1)) > HOOK_BYTES:
            return _block(f"Its input is over {HOOK_BYTES >> 20} MiB.", data)
        if policy == "":
            return _block("--policy names no file.", data)
        policy = policy or os.environ.get("LIBOS_POLICY")
        fields = [policy and os.path.abspath(policy), *map(os.environ.get, ENV), str(len(folders))]
        fields += map(os.path.abspath, folders)
        request = b"\0".join([VERSION, *(os.fsencode(field or "") for field in fields), data])
        reply = _ask_server(request)
        if reply is None:
            from libos.kernel.inspector import default_home

            reply = answer(default_home(), request)
        if reply[:2] != b"0{" or reply[-1:] != b"}":
            why = reply[1:].decode(errors="replace") if reply[:1] == b"2" else ""
            return _block(why or "`agentctl serve` gave no answer. Restart it.", data)
        sys.stdout.buffer.write(reply[1:])
        sys.stdout.flush()
        return 0
    except BaseException as error:
        return _block(f"{type(error).__name__}: {error}", data)


def _block(why: str, data: bytes) -> int:
    try:
        os.write(2, f"The libos hook failed, so this is blocked. {why}\n".encode(errors="replace"))
        if b'"tool_name":"Glob"' in data and b'"hook_event_name":"PostToolUse"' in data:
            # It has run, and a status alone would not keep back the names that it found.
            nothing = b'{"filenames":[],"numFiles":0,"durationMs":0,"truncated":true}'
            start = b'{"hookSpecificOutput":{"hookEventName":"PostToolUse","updatedToolOutput":'
            os.write(1, start + nothing + b"}}")
    except OSError:
        pass
    return 2


def _ask_server(request: bytes) -> bytes | None:
    """None if none is listening. Once a server has the request, it alone may answer."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    state = "~/Library/Application Support" if sys.platform == "darwin" else state
    home = os.path.expanduser(os.environ.get("LIBOS_HOME") or f"{state}/libos")
    server = _socket.socket(_socket.AF_UNIX)
    try:
        try:
            server.connect(os.path.join(home, SOCKET))
        except OSError:
            return None
        server.sendall(b"%d\n%s" % (len(request), request))
        return b"".join(iter(lambda: server.recv(1 << 16), b""))
    finally:
        server.close()


def answer(home: "os.PathLike[str]", request: bytes) -> bytes:
    """The same in a server and without one."""
    from pathlib import Path

    from libos.adapters.claude import hook
    from libos.errors import LibosError

    if not request.startswith(VERSION + b"\0"):
        return b"2`agentctl serve` has another libos, or another LIBOS_SYSTEM_POLICY. Restart it."
    try:
        _, policy, *values, count, rest = request.split(b"\0", len(ENV) + 3)
        *folders, data = rest.split(b"\0", int(count))
        env = dict(zip(ENV, map(os.fsdecode, values), strict=True))
        named = os.fsdecode(policy), [*map(os.fsdecode, folders)]
        return b"0" + hook.answer(Path(home), *named, env, data)
    except Exception as error:
        kind = "" if isinstance(error, LibosError) else f"{type(error).__name__}: "
        return f"2{kind}{error}".encode(errors="replace")
