"""Checking a whole log, from its first byte, trusting nothing but a key."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import orjson

from libos.audit import succession
from libos.audit.keys import KEY_FILE, Key
from libos.audit.log import stored_head
from libos.audit.merkle import Frontier
from libos.audit.notes import Head, Verifier
from libos.audit.records import NO_SEAL, Leaf, Records
from libos.audit.store import Store
from libos.errors import Tampered

Visit = Callable[[int, int | None, Leaf, bytes | None], None]
"""Gets each checked record: its position, its process's previous one, its leaf and payload,
which is None if it was erased."""
Progress = Callable[[int, int], object]
"""Gets how much is done, and of how much."""


@dataclass(frozen=True)
class Verified:
    """What a verification showed, and in `caveats` what it could not."""

    records: int
    signed: int
    key: str
    caveats: list[str]
    left_out: list[str] = field(default_factory=list)
    """What evidence lacks on purpose."""
    holds: str | None = None
    """What a bundle has all of."""


def verify_log(
    store: Store,
    verifier: Verifier | None,
    kept: str | None,
    visit: Visit,
    progress: Progress,
    restoring: bool = False,
) -> Verified:
    """Raise Tampered at the first fault. `kept` is a head that was kept elsewhere.

    Whoever is `restoring` checks the seals, and so the unsigned tail, themselves.
    """
    caveats = []
    store.query("SELECT 1 FROM head")  # fixes what is seen of the log, before its key is read
    has_key = not restoring and (store.home / KEY_FILE).exists()
    key = Key.load(store) if verifier is None or has_key else None
    if key and verifier is None:
        verifier = key.signer.verifier
        caveats.append(
            "The key came from the store itself, so a store replaced whole would pass. "
            "Keep `agentctl audit key` elsewhere and give it with --key."
        )
    changes = succession.key_records(store)
    if verifier:
        try:
            *earlier, verifier = succession.follow(verifier, changes)
        except ValueError as error:
            raise Tampered(f"The given key does not lead to the store's: {error}.") from None
        if earlier:
            caveats.append(
                f"The given key has handed over to {verifier}. If it has leaked, a thief could do "
                "that too: get the latest key from the store's operator."
            )
    if verifier is None or (key and str(key.signer.verifier) != str(verifier)):
        if key and key.has(str(verifier)):
            raise store.tampered(f"record {key.start - 1}, or an earlier change of key, is altered")
        raise Tampered(f"The store at {store.place} is signed by another key than {verifier}.")
    heads = {"its own head": stored_head(store, verifier)[1]}
    if kept is None:
        caveats.append(
            "Without a head kept elsewhere, truncation, a rollback or a rewrite by the key's "
            "holder can't be ruled out. Keep `agentctl audit head` and give it with --head."
        )
    else:
        try:
            heads["the given head"] = succession.open_kept(kept, verifier, changes)
        except ValueError as error:
            raise Tampered(f"The given head does not verify, as {error}.") from None
    size = _check_records(store, key, heads, visit, progress)
    signed = heads["its own head"].size
    if size > signed and key is None and not restoring:
        raise Tampered(
            f"The last {size - signed} records have no signature yet, and only the store's secret "
            "key can tell whether they are genuine. Run `agentctl audit head` where that key is."
        )
    if kept and (later := size - heads["the given head"].size):
        caveats.append(f"The given head does not cover the last {later} records.")
    for (digest,) in store.query("SELECT digest FROM blobs"):
        store.blob(str(digest))
    return Verified(size, signed, str(verifier), caveats)


def _check_records(
    store: Store, key: Key | None, heads: dict[str, Head], visit: Visit, progress: Progress
) -> int:
    tree, before, records = Frontier(), NO_SEAL, Records(store, None)
    whole: dict[str, int] = {}  # by process: a record whose payload an erasure would take
    sizes = {head.size for head in heads.values()}
    for position, previous, line, node, seal, payload in rows(store, progress):
        if position != tree.size or line is None:
            raise store.tampered(f"record {tree.size} is missing")
        if node != tree.append(line) or (key and seal != key.seal(position, before, line)):
            raise store.tampered(f"record {position} is not what was written there")
        before = seal
        if tree.size in sizes:
            for name, head in heads.items():
                if head.size == tree.size and head.root != tree.root():
                    raise store.tampered(f"its first {head.size} records differ from {name}")
        try:
            leaf = orjson.loads(line)
            data = records.open(position, leaf, payload)
            if leaf["kind"] == "erase" and leaf["pid"] in whole:
                raise store.tampered(f"record {whole[leaf['pid']]} has a payload that was erased")
            if data and leaf["kind"] != "erase":
                whole[leaf.get("pid")] = position
            visit(position, previous, leaf, data)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise store.tampered(f"record {position} makes no sense where it is") from None
    for name, head in heads.items():
        if head.size > tree.size:
            raise store.tampered(f"it has {tree.size} records, but {name} signs {head.size}")
    return tree.size


def rows(store: Store, progress: Progress) -> Iterator[Any]:
    """The whole table of records. A large payload is fetched alone, which bounds the memory."""
    sql = """SELECT position, previous, CAST(leaf AS BLOB), node, mac,
            CASE WHEN length(payload) >= 8192 THEN ? ELSE CAST(payload AS BLOB) END
        FROM records WHERE position > ? ORDER BY position LIMIT 1000"""
    alone = "SELECT CAST(payload AS BLOB) FROM records WHERE position = ?"
    after, [(last,)] = -(2**63), store.query("SELECT max(position) FROM records")
    while page := store.query(sql, (b"", after)):
        for row in page:
            yield row if row[5] != b"" else (*row[:5], store.query(alone, row[:1])[0][0])
        after = page[-1][0]
        progress(after, last)
