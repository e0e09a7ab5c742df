import os
import subprocess
import sys
from dataclasses import dataclass
from datetime import date

import pytest
from pydantic import BaseModel

from libos.tools.results import show


class Receipt(BaseModel):
    day: date
    tags: set[str]


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("as it is\n", "as it is\n"),
        (" ", "(empty)"),
        (None, "null"),
        (b"caf\xc3\xa9", "caf\u00e9"),
        (b"\xff\x00", "(2 bytes of binary data)"),
        ("\ud800", "\ufffd"),
        ({(1, 2): [b"a", 2**70]}, '{"[1, 2]": ["a", 1180591620717411303424]}'),
        (Point(1), '{"x": 1}'),
        (
            Receipt(day=date(2020, 1, 2), tags={"b", "a"}),
            '{"day": "2020-01-02", "tags": ["a", "b"]}',
        ),
    ],
)
def test_any_value_becomes_text(value, text):
    assert show(value) == text


def test_a_set_reads_the_same_in_every_interpreter():
    code = (
        "from libos.tools.results import show; print(show({(c, frozenset('xyz')) for c in 'abc'}))"
    )
    texts = {
        subprocess.check_output(
            [sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(texts) == 1
