"""The keys of an image, and the arguments of `attach`, that are not about its authority."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

from libos.documents import Problem, describe
from libos.errors import BadInput
from libos.kernel.enclosure import Enclosure


class Settings(Enclosure, total=False):
    priority: int
    weight: float
    prices: Mapping[str, Mapping[str, float]]
    schemas: Mapping[str, Any]
    window: int
    skills: Sequence[str]


# Each of these modules has `setting_problems(key, value)`, and is imported only if it is needed.
_CHECKED_BY = {
    "priority": "scheduler",
    "weight": "scheduler",
    "resources": "scheduler",
    "prices": "pricing",
    "schemas": "objects",
    "window": "objects",
    "skills": "skills",
}
KEYS = tuple(_CHECKED_BY)


def problems(given: Mapping[str, Any]) -> Iterator[Problem]:
    for key, value in given.items():
        check = import_module(f"libos.kernel.{_CHECKED_BY[key]}").setting_problems
        yield from (((key, *where), why) for where, why in check(key, value))


def split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings among the options, checked, and the rest."""
    settings = {key: options[key] for key in KEYS if options.get(key) is not None}
    if found := [*problems(settings)]:
        raise BadInput("\n".join(describe(*problem) for problem in found))
    return settings, {key: value for key, value in options.items() if key not in KEYS}
