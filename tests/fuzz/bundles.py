"""Edits to a real bundle, one a line: if it still verifies, it holds exactly what it did.

An edit is a line's number, a verb and a text. `{N}` in the text stands for what line N has there.
"""

import json
import os
import random
import re
from contextlib import closing, contextmanager, suppress
from unittest.mock import patch

import libos
from libos.audit.bundle import Bundle
from libos.audit.evidence import EvidenceStore, open_file
from libos.audit.notes import Verifier
from libos.audit.store import Place
from libos.errors import BadInput, StoreError
from libos.kernel.custody import rotate
from tests.fuzz.mutations import ODD, of_text

FIELDS = ("head", "record", "leaf", "proof", "payload", "erased", "blobs", "blob")
SEEDS = [b"", b"3 drop", b"4 payload {5}", b"5 erased 6\n5 payload", b"2 40 x", b"6 copy {7}"]
_text = of_text([*'0123456789{}[]",\\= \n'])


def mutate(data, dice):
    if dice.random() < 0.3:
        return _text(data, dice)
    verb = dice.choice([*FIELDS, "drop", "copy", dice.randrange(900)])
    values = ["", f"{{{dice.randrange(20)}}}", dice.randrange(20), json.dumps(dice.choice(ODD))]
    edit = f"{dice.randrange(20)} {verb} {dice.choice(values)}"
    return b"\n".join([*data.split(b"\n")[: dice.randrange(3)], edit.encode()])


def edited(bundle, script):
    lines = bundle.split(b"\n")
    for number, verb, text in re.findall(rb"(?m)^(\d{1,3}) (\w{1,8}) ?(.*)", script):
        at, other = int(number) % len(lines), re.fullmatch(rb"\{(\d{1,3})\}", text)
        source = other and lines[int(other[1]) % len(lines)]
        if verb == b"drop" and len(lines) > 1:
            del lines[at]
        elif verb == b"copy":
            lines.insert(at, source or text)
        elif verb.isdigit():
            lines[at] = lines[at][: int(verb)] + text + lines[at][int(verb) + 1 :]
        else:
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                line, key = json.loads(lines[at]), verb.decode()
                line.pop(key, None)
                if text:
                    line[key] = json.loads(source)[key] if source else json.loads(text)
                lines[at] = json.dumps(line).encode()
    return b"\n".join(lines)


def pay(to: str) -> str:
    return "paid"


def export(folder):
    """The same bytes each time, so that a saved input means the same."""
    with (
        patch.object(os, "urandom", random.Random(0).randbytes),
        libos.Kernel(home=folder / "home", clock=lambda: 2e9, database="") as kernel,
    ):
        kernel._journal()
        key = Verifier.parse(kernel.key())
        for name in ("other", "run"):
            rotate(kernel._journal())
            with kernel.attach(name, [pay]) as proc:
                proc.call_sync("pay", to="a")
                proc.call_sync("pay", to="b")
        kernel.export(proc.pid, folder / "bundle")
    return (folder / "bundle").read_bytes(), key


class Undo(Exception):
    """Empties the private store for the next input."""


@contextmanager
def checking(folder):
    (original, key), path = export(folder), folder / "edited"
    (folder / "private").mkdir(0o700)

    def contents(bundle):
        path.write_bytes(bundle)
        with suppress(Undo), store.transaction(write=True), open_file(path) as file:
            Bundle(file, store, lambda *_: None).load(key)
            held = [store.query(f"SELECT * FROM {it} ORDER BY 1") for it in ("records", "blobs")]
            raise Undo
        return held

    def check(data):
        with suppress(BadInput, StoreError):
            assert contents(edited(original, data)) == wanted

    with closing(EvidenceStore(Place(folder / "private"), filling=True)) as store:
        wanted = contents(original)
        yield check
        assert contents(original) == wanted
