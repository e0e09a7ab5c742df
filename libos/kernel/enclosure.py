"""What the operator passes into a process's sandbox. Only names go on record, never values."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from libos.capabilities.allowances import USUAL, parse_limit
from libos.documents import Problem, describe, unknown
from libos.errors import BadInput
from libos.network import secrets
from libos.network.environment import PROXY_PORT


class Enclosure(TypedDict, total=False):
    """The keys of an image, and the arguments of `attach`, that shape its commands' sandbox."""

    sandbox: Mapping[str, str]
    limits: Mapping[str, str | float]
    env: Sequence[str]
    expose: Sequence[str]
    forward: Sequence[int]
    secrets: Mapping[str, Mapping[str, Any]]


KEYS = tuple(Enclosure.__annotations__)
_MAPPINGS = {"sandbox": ("image", "runtime"), "limits": tuple(USUAL)}


def problems(given: Mapping[str, Any]) -> Iterator[Problem]:
    for key, value in given.items():
        if key == "secrets":
            yield from (((key, *where), why) for where, why in secrets.problems(value))
        elif key not in KEYS:
            yield (key,), unknown("key", key, KEYS)
        elif not isinstance(value, Mapping if key in _MAPPINGS else list | tuple):
            yield (key,), f"must be a {'mapping' if key in _MAPPINGS else 'list'}"
        else:
            for at, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                if why := _problem(given, key, at, item):
                    yield (key, at), why


def _problem(given: Mapping[str, Any], key: str, at: Any, item: Any) -> str | None:
    if key in _MAPPINGS and at not in _MAPPINGS[key]:
        return unknown("key", at, _MAPPINGS[key])
    if key == "limits":
        try:
            parse_limit(at, item)
        except BadInput as error:
            return str(error)
    elif key == "forward" and item == PROXY_PORT:
        return f"{item} is the port of the sandbox's proxy; use another"
    elif key == "forward":
        return None if type(item) is int and 0 < item < 65536 else "must be a port, 1 to 65535"
    elif not (isinstance(item, str) and item and "\0" not in item):
        return "must be text"
    elif at == "runtime" and "image" not in given[key]:
        return "a runtime is for OCI containers, so name an `image` too"
    elif key == "env" and not (item.isascii() and item.isidentifier()):
        return "must be the name of a variable, whose value is taken from the environment"
    elif key == "env" and item in _secret_variables(given.get("secrets")):
        return f"{item} is a secret, and `env` would pass in its value; keep one of the two"
    return None


def _secret_variables(specs: Any) -> set[str]:
    if not specs or secrets.problems(specs):
        return set()
    return {*specs, *(spec.get("env", name) for name, spec in specs.items())}


def settle(given: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The form that goes on record, with paths made absolute from `folder`."""
    if "expose" in given and isinstance(given["expose"], list | tuple):
        paths = [os.fspath(p) if isinstance(p, os.PathLike) else p for p in given["expose"]]
        given = {**given, "expose": paths}
    if found := [*problems(given)]:
        raise BadInput("\n".join(describe(*problem) for problem in found))

    def absolute(path: str) -> str:
        return os.path.abspath(folder / os.path.expanduser(path))

    settled = {key: value for key, value in given.items() if value}
    if "expose" in settled:
        settled["expose"] = [*map(absolute, settled["expose"])]
    if "secrets" in settled:
        settled["secrets"] = {
            name: {**spec, **({"file": absolute(spec["file"])} if "file" in spec else {})}
            for name, spec in settled["secrets"].items()
        }
    return settled


def check_present(enclosure: Mapping[str, Any]) -> secrets.Secrets:
    """Whenever a process is started or taken up: what it names has to be here."""
    for name in enclosure.get("env", ()):
        if name == "LIBOS_DATABASE_URL":
            raise BadInput(f"{name} opens the log, so it can't be passed in. Use another variable.")
        if name not in os.environ:
            raise BadInput(f"The variable {name} is to be passed in, but is not set. Export it.")
    for path in enclosure.get("expose", ()):
        from libos.sandbox.container.view import exposable

        exposable(Path(path))
    own, others = enclosure.get("secrets", {}), enclosure.get("ancestors", ())
    return secrets.Secrets(own, others=others) if own or others else secrets.NONE


def handed_down(enclosure: Mapping[str, Any]) -> dict[str, Any]:
    """A child can meet its ancestors' secrets in a file or a lent tool's result."""
    every = [*enclosure.get("ancestors", ()), *filter(None, [enclosure.get("secrets")])]
    return {"ancestors": every} if every else {}
