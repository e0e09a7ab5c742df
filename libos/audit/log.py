"""The log: records appended under the key's seal, and heads signed over them.

Every method runs inside a transaction of the store. Nothing is read without being checked.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any

import orjson

from libos.audit.keys import KEY_FILE, NEXT_FILE, Key, despite_rotation, settle
from libos.audit.merkle import Frontier, peaks
from libos.audit.notes import Head, Verifier
from libos.audit.records import NO_SEAL, SALT, Leaf, Records
from libos.audit.store import FORMAT, Store
from libos.audit.succession import statement
from libos.errors import BadInput, StoreError

PAGE = 1000  # records read at a time
_LAST = "SELECT position, mac FROM records ORDER BY position DESC LIMIT 1"
_FROM = f"""SELECT position, CAST(leaf AS BLOB), mac, node FROM records
    WHERE position >= ? ORDER BY position LIMIT {PAGE}"""


def stored_head(store: Store, verifier: Verifier) -> tuple[str, Head]:
    rows = store.query("SELECT CAST(note AS BLOB) FROM head")
    if not rows or rows[0][0] is None:
        raise store.tampered("its signed head is gone")
    try:
        note = rows[0][0].decode()
        return note, verifier.open_head(note)
    except ValueError as error:
        raise store.tampered(f"its head does not verify, as {error}") from None


def moved_to(store: Store) -> str | None:
    """The id of the store that the last record hands the log to. Its seal is not checked."""
    last = "SELECT CAST(leaf AS BLOB) FROM records ORDER BY position DESC LIMIT 1"
    for (line,) in store.query(last):
        with suppress(ValueError, LookupError, TypeError):
            return str(leaf["to"]) if (leaf := orjson.loads(line))["kind"] == "moved" else None
    return None


class Log(Records):
    key: Key
    _unsettled = False  # a rotation may have been cut short

    def __init__(self, store: Store) -> None:
        self.store = store
        self._rows: list[tuple[Any, ...]] = []
        self.tree, self._seal, self.signed = Frontier(), NO_SEAL, 0
        if not store.query("SELECT 1 FROM records UNION ALL SELECT 1 FROM head LIMIT 1"):
            self._create()
        despite_rotation(store, self._open)

    def _create(self) -> None:
        with self.store.transaction(write=True):
            if not self.store.query("SELECT 1 FROM head"):  # else another writer came first
                self.key = Key.make()
                path = self.store.home / KEY_FILE
                if path.exists():  # of a lost log, whose name must not get a second history
                    path.replace(path.with_name(f"key.lost-{os.urandom(4).hex()}"))
                self.key.save(path)
                key = str(self.key.signer.verifier)
                self.append({"kind": "store", "format": FORMAT, "key": key}, None, None)
                self.flush(sign=True)

    def _open(self) -> None:
        with self.store.transaction(write=False):
            self._check()

    def _load_key(self) -> None:
        self.key = Key.load(self.store)
        self._unsettled = (self.store.home / NEXT_FILE).exists()

    def _check(self) -> None:
        """Check the last head and the tail after it, which costs the same for any size of log."""
        self._check_here(moved_to(self.store))  # and fixes what is seen, before the key is read
        self._load_key()
        _, head = stored_head(self.store, self.key.signer.verifier)
        ends = peaks(head.size)
        rows = self.store.query(
            "SELECT CAST(node AS BLOB), CAST(mac AS BLOB) FROM records "
            f"WHERE position IN ({','.join(map(str, ends))}) ORDER BY position"
        )
        self.tree = Frontier(head.size, (node for node, _ in rows))
        if len(rows) != len(ends) or self.tree.root() != head.root:
            raise self.store.tampered(f"its records are not the {head.size} that its head signs")
        self._seal, self.signed = rows[-1][1], head.size
        self.read(head.size - 1)
        for _ in self.catch_up():
            pass

    def _check_here(self, target: object) -> None:
        if target and not self.store.remote:
            raise StoreError(
                f"The store at {self.store.place} has moved to PostgreSQL. Set LIBOS_DATABASE_URL "
                "to the URL that `agentctl database move` had, and start again."
            )

    @property
    def seal(self) -> bytes:
        """That of the last record."""
        return self._seal

    def is_current(self) -> bool:
        return self.store.query(_LAST) == [(self.tree.size - 1, self._seal)]

    def catch_up(self) -> Iterator[tuple[int, Leaf]]:
        """Check and take in what other writers have appended."""
        tree = self.tree
        while True:
            rows = self.store.query(_FROM, (tree.size - 1,))
            if not rows or rows[0][0] != tree.size - 1 or rows[0][2] != self._seal:
                raise self.store.tampered(f"record {tree.size - 1} was removed or replaced")
            for position, leaf, seal, node in rows[1:]:
                if position != tree.size or seal != self.key.seal(position, self._seal, leaf):
                    raise self.store.tampered(f"record {tree.size} was not written with its key")
                if node != tree.append(leaf):
                    raise self.store.tampered(f"the tree hash of record {position} is wrong")
                self._seal = seal
                if (read := orjson.loads(leaf))["kind"] == "key":
                    self._follow(read["key"])
                elif read["kind"] == "moved":
                    self._check_here(read["to"])
                yield position, read
            if len(rows) < PAGE:
                return

    def _follow(self, public: str) -> None:
        self._load_key()
        if not self.key.has(public):
            raise StoreError(
                f"The store's key was rotated to {public}, which {self.store.home / KEY_FILE} "
                "does not have. Copy that file from the machine that rotated it."
            )

    def rotate(self, time: int, outside: Any = None) -> None:
        """Go on under a new key. Sign in this transaction, and `settle` in a later one."""
        settle(self.store)
        old, position = self.key.signer, self.tree.size
        key = Key.make(self.key, position + 1, outside)
        if self.key.has(new := str(key.signer.verifier)):
            raise BadInput("The store has had that key before. Give it a new one.")
        leaf = {"kind": "key", "time": time, "key": new, "was": str(old.verifier)}
        self.append(leaf | {"handover": old.sign(statement(position, new))}, None, None)
        key.save(self.store.home / NEXT_FILE)
        self.key, self._unsettled = key, False

    def append(self, leaf: Leaf, payload: bytes | None, previous: int | None) -> int:
        """Add a record. `previous` is the position of the last one of the same process."""
        if payload is not None:
            payload = os.urandom(SALT) + payload
            leaf["payload"] = sha256(payload).hexdigest()
        line = orjson.dumps(leaf, option=orjson.OPT_SORT_KEYS)
        position = self.tree.size
        self._seal = self.key.seal(position, self._seal, line)
        self._rows.append((position, previous, line, self.tree.append(line), self._seal, payload))
        return position

    def flush(self, sign: bool = False) -> None:
        """Hand the appended records to the store, with a head over them if asked."""
        if self._rows:
            self.store.put_records(self._rows)
            self._rows = []
        if sign and self.signed < self.tree.size:
            if self._unsettled:
                settle(self.store)
                self._unsettled = False
            note = self.key.signer.sign_head(self.tree.size, self.tree.root())
            self.store.put_head(note.encode())
            self.signed = self.tree.size

    def mark(self) -> tuple[int, list[bytes], bytes, int, Key]:
        return self.tree.size, self.tree.nodes.copy(), self._seal, self.signed, self.key

    def rewind(self, mark: tuple[int, list[bytes], bytes, int, Key]) -> None:
        """Forget what a failed transaction appended."""
        self.tree.size, self.tree.nodes, self._seal, self.signed, self.key = mark
        self._rows = []

    def _query(self, sql: str, *positions: int) -> list[Any]:
        self.flush()
        return self.store.query(sql, positions)
