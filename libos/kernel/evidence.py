"""Opening evidence: it is checked into a private store, whose indexes are built from its records.

So every reader works on it as on any store, and the original is only ever read.
"""

import logging
import tempfile
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import orjson

from libos.audit.evidence import EvidenceStore, copy_store
from libos.audit.notes import Verifier
from libos.audit.records import Records
from libos.audit.store import Place, Store
from libos.audit.verify import Verified, verify_log
from libos.kernel import index
from libos.kernel.refolding import Refolding
from libos.kernel.state import State
from libos.memory.objects import Objects, value_of
from libos.memory.objects_audit import found_at

log = logging.getLogger("libos")


@dataclass(frozen=True, repr=False)
class Evidence(Place):
    """`home` is the private folder. It goes when this does."""

    source: Path = Path()
    folder: tempfile.TemporaryDirectory[str] | None = field(default=None, compare=False)

    @classmethod
    def at(cls, source: Path) -> "Evidence":
        folder = tempfile.TemporaryDirectory(prefix="libos-evidence-")
        return cls(Path(folder.name), source=source.resolve(), folder=folder)

    def open(self) -> Store:
        if not (self.home / "checked").exists():
            for caveat in self.check(None, None).left_out:
                log.warning("%s", caveat)
            (self.home / "checked").touch()
        return EvidenceStore(self)

    def exists(self) -> bool:
        return True  # or else opening it says why not

    def __str__(self) -> str:
        return str(self.source)

    def check(self, verifier: Verifier | None, kept: str | None) -> Verified:
        """Fill the private store, or raise Tampered and leave it empty."""
        store = EvidenceStore(self, filling=True)
        with closing(store), store.transaction(write=True):
            fold = Refolding(Records(store, None), partial(_keep, store))
            unsigned = copy_store(self.source, store)
            verified = verify_log(store, verifier or first_key(store), kept, fold.visit)
            fold.finish()
            _build_indexes(store, fold)
        left_out = [f"The last {unsigned} records have no signature yet, and are left out."]
        return replace(verified, left_out=left_out * bool(unsigned))


def first_key(store: Store) -> Verifier:
    try:
        [(line,)] = store.query("SELECT leaf FROM records WHERE position = 0")
        return Verifier.parse(orjson.loads(line)["key"])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise store.tampered("record 0 names no key") from None


def _keep(store: Store, state: State) -> None:
    for table in ("processes", "requests"):
        store.write(f"DELETE FROM {table} WHERE pid = ?", [(state.pid,)])
    store.write(f"INSERT INTO processes VALUES (?{', ?' * 11})", [index.row_of(state)])
    store.write("INSERT INTO requests VALUES (?, ?)", index.requests_of(state))


def _build_indexes(store: Store, fold: Refolding) -> None:
    records = fold.records
    store.write("INSERT INTO types VALUES (?, ?)", fold.types.items())
    store.write("INSERT INTO stains VALUES (?, ?, ?)", fold.stains())
    for position in fold.versions:
        if (found := found_at(records, position)).name:
            Objects(records, []).add(found, value_of(records, found))
