"""Reach files, tools and people from sandboxed code. Every call is judged by the gate."""

# The build installs this file as the guest's `libos` package. The host never imports it.

import builtins
import errno
import json
import sys
from collections.abc import Hashable
from os import fspath
from types import SimpleNamespace
from typing import Any

import wit_world

from libos.sandbox import wire


class LibosError(Exception):
    """Catch this to catch them all."""


class Denied(LibosError):
    """The gate refused the call. `reason` says why, and `rules` by which rules."""


class BudgetExceeded(Denied):
    """The process has spent its budget."""


class InvalidCall(Denied):
    """The arguments don't fit the call."""


class ToolError(LibosError):
    """The tool raised. `kind` is the name of the exception's class."""


class NetError(LibosError):
    """A request got no answer."""


class BadInput(LibosError, ValueError):
    """A value is wrong. Nothing was changed."""


def call(name: str, /, **args: Any) -> Any:
    """Call a tool and return its result."""
    return _syscall("call", name=name, args=args)


def ask(question: str) -> Any:
    """Ask a person and return the answer."""
    return _syscall("ask", question=question)


def fetch(
    url: str, method: str = "GET", headers: dict[str, str] | None = None, body: str | bytes = b""
) -> SimpleNamespace:
    """Make an HTTP request. The response has `url`, `status`, `headers`, `body` and `text`."""
    request = {"url": url, "method": method, "headers": headers or {}, "body": body or b""}
    return SimpleNamespace(**_syscall("fetch", **request))


def read_skill(name: str, path: str = "SKILL.md") -> Any:
    """A text file of a skill."""
    return _syscall("read_skill", name=name, path=fspath(path))


class memory:
    """The process's objects."""

    @staticmethod
    def get(key: str) -> Any:
        return _syscall("memory.get", key=key)

    @staticmethod
    def put(key: str, value: Any) -> Any:
        return _syscall("memory.put", key=key, value=value)


class fs:
    """The workspace's files. Paths are relative to its root."""

    @staticmethod
    def read(path: str) -> Any:
        return _syscall("fs.read", path=fspath(path))

    @staticmethod
    def read_bytes(path: str) -> Any:
        return _syscall("fs.read_bytes", path=fspath(path))

    @staticmethod
    def list(path: str = ".") -> Any:
        return _syscall("fs.list", path=fspath(path))

    @staticmethod
    def search(pattern: str, path: str = ".") -> Any:
        return _syscall("fs.search", pattern=pattern, path=fspath(path))

    @staticmethod
    def write(path: str, data: str | bytes) -> Any:
        return _syscall("fs.write", path=fspath(path), data=data)

    @staticmethod
    def edit(path: str, old: str, new: str) -> Any:
        return _syscall("fs.edit", path=fspath(path), old=old, new=new)

    @staticmethod
    def delete(path: str) -> Any:
        return _syscall("fs.delete", path=fspath(path))

    @staticmethod
    def move(source: str, destination: str) -> Any:
        return _syscall("fs.move", source=fspath(source), destination=fspath(destination))


def _syscall(name: str, /, **args: Any) -> Any:
    parsed = json.loads(wit_world.syscall(wire.encode([name, args])))
    reply = wire.unpack(parsed, sys.maxsize, _hashable)
    if "value" in reply:
        return reply["value"]
    kind = globals().get(reply["error"]) or getattr(builtins, reply["error"])
    error = kind(*reply["args"])
    for field, value in reply["fields"].items():
        # Error numbers travel by name, because WASI's are not the host's.
        setattr(error, field, getattr(errno, value, errno.EIO) if field == "errno" else value)
    raise error


def _hashable(key: Any) -> Hashable:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key
