"""`audit verify`: the whole log, and every index against a fresh fold of it."""

from contextlib import closing

from libos.audit.keys import despite_rotation
from libos.audit.notes import Verifier
from libos.audit.proofs import tidy
from libos.audit.records import Records
from libos.audit.store import Place, Store
from libos.audit.verify import Progress, Verified, verify_log
from libos.errors import BadInput
from libos.kernel import index
from libos.kernel.erasing import unfinished
from libos.kernel.evidence import Evidence
from libos.kernel.questions import catalog
from libos.kernel.refolding import Refolding
from libos.kernel.state import State
from libos.memory import objects_audit


def parse_key(key: str) -> Verifier:
    try:
        return Verifier.parse(key)
    except ValueError as error:
        raise BadInput(f"The given key can't be used: {error}. See `agentctl audit key`.") from None


def verify(
    place: Place,
    key: str | None,
    head: str | None,
    proof: str | None,
    progress: Progress,
    restoring: bool = False,
) -> Verified:
    verifier, head = None if key is None else parse_key(key), head if head is None else tidy(head)
    if proof is not None and not (head and isinstance(place, Evidence) and place.source.is_file()):
        raise BadInput("--proof joins a bundle's head to the one given with --head.")
    if isinstance(place, Evidence):
        return Evidence.at(place.source).check(verifier, head, proof, progress, whole=True)

    def check() -> Verified:
        with store.transaction(write=False):
            indexes = _Indexes(store)
            fold = Refolding(Records(store, None), indexes.compare)
            verified = verify_log(store, verifier, head, fold.visit, progress, restoring)
            fold.finish()
            fold.check_blobs()
            indexes.finish(fold)
            store.check_structure()
        return verified

    # A connection of its own, as a log that fails its checks can't be opened for use.
    with closing(place.open()) as store:
        verified = despite_rotation(store, check)
        catalog.check(store)
    verified.caveats.extend(unfinished(store.home))
    return verified


class _Indexes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._tail: dict[str, tuple[int, int]] | None = None
        self._wrong: set[str] = set()  # so far: a process that has ended can get more records

    def compare(self, state: State) -> None:
        store, pid = self._store, state.pid
        if self._tail is None:
            self._tail = index.tail(
                store, store.query("SELECT max(position) FROM records")[0][0] + 1
            )
        rows = [index.caught_up(row, self._tail) for row in index.listed(store, "pid = ?", pid)]
        requests = store.query("SELECT id, pid FROM requests WHERE pid = ?", (pid,))
        self._wrong.add(pid)
        if rows == [index.row_of(state)] and {*requests} == {*index.requests_of(state)}:
            self._wrong.remove(pid)

    def finish(self, fold: Refolding) -> None:
        store = self._store
        if self._wrong:
            raise store.tampered(
                f"its index of process {min(self._wrong)} differs from the records"
            )
        if fold.types != dict(store.query("SELECT digest, position FROM types")):
            raise store.tampered("its index of types differs from the records")
        strays = "SELECT 1 FROM requests WHERE pid NOT IN (SELECT pid FROM processes) LIMIT 1"
        if store.query(strays) or store.query("SELECT count(*) FROM processes") != [
            (len(fold.last),)
        ]:
            raise store.tampered("its indexes list a process or request that has no record")
        objects_audit.check(fold.records, fold.versions)
        if fold.stains() != set(store.query("SELECT path, label, pid FROM stains")):
            raise store.tampered("its index of labelled files differs from the records")
