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

from libos.audit.bundle import Bundle
from libos.audit.evidence import (
    UNTRUSTED_KEY,
    EvidenceLog,
    EvidenceStore,
    copy_store,
    named_key,
    open_file,
)
from libos.audit.notes import Verifier
from libos.audit.records import Records
from libos.audit.store import Place, Store
from libos.audit.verify import Progress, Verified, rows, verify_log
from libos.errors import LibosError
from libos.kernel import index
from libos.kernel.refolding import Refolding
from libos.kernel.state import State
from libos.memory.objects import Objects, value_of
from libos.memory.objects_audit import found_at

log = logging.getLogger("libos")


@dataclass(frozen=True, repr=False)
class Evidence(Place):
    """`home` is in a private folder, which goes when this does."""

    source: Path = Path()
    folder: tempfile.TemporaryDirectory[str] | None = field(default=None, compare=False)

    @classmethod
    def at(cls, source: Path) -> "Evidence":
        folder = tempfile.TemporaryDirectory(prefix="libos-evidence-")
        (home := Path(folder.name, "store")).mkdir(0o700)
        return cls(home, source=source.resolve(), folder=folder)

    def open(self) -> Store:
        if not (self.home / "checked").exists():
            for caveat in self.check().left_out:
                log.warning("%s", caveat)
            (self.home / "checked").touch()
        return EvidenceStore(self)

    def exists(self) -> bool:
        return True  # or else opening it says why not

    def __str__(self) -> str:
        return str(self.source)

    def check(
        self,
        verifier: Verifier | None = None,
        kept: str | None = None,
        proof: str | None = None,
        progress: Progress = lambda *_: None,
        whole: bool = False,
    ) -> Verified:
        """Fill the private store, or raise and leave it empty. `whole` allows no unsigned tail."""
        store = EvidenceStore(self, filling=True)
        with closing(store), store.transaction(write=True):
            try:
                if self.source.is_dir():
                    return _take_store(self.source, store, verifier, kept, progress, whole)
                with open_file(self.source) as file:
                    return _take_bundle(Bundle(file, store, progress), store, verifier, kept, proof)
            except (LibosError, OSError):
                raise
            except Exception as error:  # signed, but not by a libos that was working as it should
                raise store.tampered(f"its records make no sense ({error!r:.80})") from None


def _take_store(
    folder: Path,
    store: EvidenceStore,
    verifier: Verifier | None,
    kept: str | None,
    progress: Progress,
    whole: bool,
) -> Verified:
    unsigned = copy_store(folder, store)
    fold = Refolding(Records(store, None), partial(_keep, store))
    verified = verify_log(store, verifier or named_key(store), kept, fold.visit, progress)
    tail = f"records from {verified.records} on ({unsigned}) have no signature"
    if unsigned and whole:
        raise store.tampered(f"the {tail}. If they are genuine, `agentctl audit head` signs them")
    _build_indexes(store, fold)
    fold.check_blobs()
    caveats = [UNTRUSTED_KEY] * (verifier is None) + verified.caveats
    left_out = [f"The {tail}, and are left out."] * bool(unsigned)
    return replace(verified, caveats=caveats, left_out=left_out)


def _take_bundle(
    bundle: Bundle, store: Store, verifier: Verifier | None, kept: str | None, proof: str | None
) -> Verified:
    bundle.load(verifier)
    head = None if kept is None else bundle.compare(kept, proof)
    fold = Refolding(records := EvidenceLog(store), partial(_keep, store))
    for position, previous, line, _, _, payload in rows(store, lambda *_: None):
        leaf = orjson.loads(line)
        fold.visit(position, previous, leaf, records.open(position, leaf, payload))
    _build_indexes(store, fold)
    return bundle.describe(verifier is not None, head)


def _keep(store: Store, state: State) -> None:
    for table in ("processes", "requests"):
        store.write(f"DELETE FROM {table} WHERE pid = ?", [(state.pid,)])
    store.write(f"INSERT INTO processes VALUES (?{', ?' * 11})", [index.row_of(state)])
    store.write("INSERT INTO requests VALUES (?, ?)", index.requests_of(state))


def _build_indexes(store: Store, fold: Refolding) -> None:
    records = fold.records
    fold.finish()
    store.write("INSERT INTO types VALUES (?, ?)", fold.types.items())
    store.write("INSERT INTO stains VALUES (?, ?, ?)", fold.stains())
    for position in fold.versions:
        if (found := found_at(records, position)).name:
            Objects(records, []).add(found, value_of(records, found))
