"""Evident: of 1,000 different alterations, each is caught and located, or changes nothing shown."""

import fcntl
import os
import random
import re
import shutil
import sqlite3
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import libos
from libos import limits
from tests.audit import incident
from tests.audit.incident import shown

SEED = os.environ.get("ALTERATIONS_SEED", "")  # another gives another store and other alterations
TABLES = (*["records"] * 6, "blobs", "head", "processes", "requests", "objects", "words_data")
LOCATED = (
    r"(record|line|byte|first|from|has|last) \d|(blob|process) \S+ (is|lacks)|"
    r"process [0-9a-f]{12}|its (signed )?head|"
    r"index(es)? (of|list)|its tables?|log\.db|a bundle: it|has format|record of its keys"
)


def build_alike(into):
    """The same bytes each time. The folder's path is on record, so that is fixed too."""
    folder, clock = Path(tempfile.gettempdir(), f"libos-alterations-{os.getuid()}"), lambda: 2e9
    with open(f"{folder}.lock", "w") as lock, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(folder, ignore_errors=True)
        patch.setattr(os, "urandom", random.Random(SEED).randbytes)
        patch.setattr(time, "time_ns", lambda: int(clock()) * 10**9)
        for name in ("SLOW_SYNC_SECONDS", "EVICT_SECONDS"):  # or the machine's load orders records
            patch.setattr(limits, name, 1000)
        case = incident.build(folder / "project", folder / "home", clock=clock)
        with libos.Kernel(home=case.home, clock=clock, database="") as kernel:
            kernel.export(case.boss, folder / "bundle")
            head = kernel.head()
        shutil.move(folder, into)
    return SimpleNamespace(home=into / "home", bundle=into / "bundle", key=case.key, head=head)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_alike(tmp_path_factory.mktemp("alterations") / "built")


@pytest.mark.slow
def test_what_is_altered_is_the_same_each_time(built, tmp_path):
    again = build_alike(tmp_path / "again")
    assert again.bundle.read_bytes() == built.bundle.read_bytes()
    assert (again.home / "log.db").read_bytes() == (built.home / "log.db").read_bytes()


def flip(rng, data):
    at = rng.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def alter_lines(rng, data):
    lines = data.splitlines(keepends=True)
    one, other = rng.randrange(len(lines)), rng.randrange(len(lines))
    match rng.randrange(8):
        case 0:
            del lines[one : one + rng.randint(1, 3)]
        case 1:
            lines.insert(one, lines[other])
        case 2:
            lines[one], lines[other] = lines[other], lines[one]
        case 3:
            return data[: rng.randrange(len(data))] + rng.choice([b"", b"\nend\n"])
        case 4:  # one line's value in another's place
            field = rb'"%s":("[^"]*"|\d+)(?=[,}])' % rng.choice([b"record", b"proof", b"payload"])
            taken = re.search(field, lines[other])
            mark = b'"erased":%d' % rng.randrange(60)
            lines[one] = re.sub(field, taken[0] if taken else mark, lines[one])
        case _:
            lines[one] = flip(rng, lines[one])
    return b"".join(lines)


def alter_rows(rng, file):
    with closing(sqlite3.connect(file)) as db, db:
        table = rng.choice(TABLES)
        cursor = db.execute(f"SELECT * FROM {table}")
        names, rows = [it[0] for it in cursor.description], cursor.fetchall()
        row, other, at = rng.choice(rows), rng.choice(rows), rng.randrange(len(names))
        where, value = f"WHERE {names[0]} = ?", row[at]
        if isinstance(value, bytes):
            near = [flip(rng, value), value[:-1], rng.randrange(60).to_bytes(8), b"withheld"]
        else:
            near = [value + 1, value - 1] if isinstance(value, int) else [f"{value}x", "done"]
        match rng.randrange(8):
            case 0:
                db.execute(f"DELETE FROM {table} {where}", row[:1])
            case 1:
                first = max(it[0] for it in rows) + 1 if isinstance(row[0], int) else "f" * 12
                db.execute(
                    f"INSERT INTO {table} VALUES (?{', ?' * len(row[1:])})", (first, *row[1:])
                )
            case _:
                value = rng.choice([*near, *near, other[at], None, 7, "text"])
                db.execute(f"UPDATE {table} SET {names[at]} = ? {where}", (value, row[0]))


def alter_store(rng, file):
    data = file.read_bytes()
    if rng.random() < 0.25:
        used = rng.choice([*re.finditer(rb"[^\0]{1,64}", data)])
        file.write_bytes(data[: used.start()] + flip(rng, used[0]) + data[used.end() :])
    else:
        try:
            alter_rows(rng, file)
        except sqlite3.IntegrityError:
            return data
    return file.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "count"), [("bundle", 400), ("copy", 300), ("store", 300)])
def test_an_alteration_is_caught_and_located_or_changes_nothing(built, tmp_path, kind, count):
    home = shutil.copytree(built.home, tmp_path / "home")
    file = tmp_path / "run" if kind == "bundle" else home / "log.db"
    original = (built.bundle if kind == "bundle" else file).read_bytes()
    where = {"bundle": {"evidence": file}, "copy": {"evidence": home}, "store": {"home": home}}

    def look():
        with libos.Kernel(**where[kind], database="") as kernel:
            return shown(kernel)

    file.write_bytes(original)
    expected, seen, outcomes, rng = look(), {hash(original)}, Counter(), random.Random(kind + SEED)
    while outcomes.total() < count:
        for leftover in home.glob("log.db-*"):
            leftover.unlink()
        file.write_bytes(alter_lines(rng, original) if kind == "bundle" else original)
        altered = file.read_bytes() if kind == "bundle" else alter_store(rng, file)
        if hash(altered) in seen:
            continue
        seen.add(hash(altered))
        try:
            with libos.Kernel(**where[kind], database="") as kernel:
                kernel.verify(built.key, built.head)
        except libos.LibosError as error:
            assert re.search(LOCATED, str(error).replace(str(tmp_path), "")), error
            outcomes["caught"] += 1
        else:
            assert look() == expected
            outcomes["harmless"] += 1
    print(kind, outcomes)
    assert outcomes["caught"] > count / 2
