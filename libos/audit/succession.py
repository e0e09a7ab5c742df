"""Records of kind `key`, which have no pid. Their leaves alone lead from one key to the next.

`key` is the new public key and `was` the old. After a rotation, `handover` is a note in which the
old key signs the new one and the record's position. After a restore there is none.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import orjson

from libos.audit.notes import Head, Verifier
from libos.audit.store import Store

KeyRecords = Iterable[tuple[int, dict[str, Any]]]


def statement(position: int, new: str) -> str:
    """No head can be mistaken for it, as a key's name has no space."""
    return f"libos key rotation v1\n{position}\n{new}\n"


def follow(trusted: Verifier, records: KeyRecords) -> list[Verifier]:
    """`trusted` and each key that it leads to. The last signs heads. Raises ValueError.

    `records` are positions and leaves, oldest first. Those from before `trusted` are passed over.
    """
    keys = [trusted]
    for position, leaf in records:
        if len(keys) == 1 and leaf.get("was") != str(trusted):
            continue
        try:
            new = Verifier.parse(str(leaf.get("key")))
        except ValueError as error:
            raise ValueError(f"the new key in record {position} is refused, as {error}") from None
        if "handover" not in leaf:
            raise ValueError(
                f"record {position} says that it was restored from a backup and went on as {new}, "
                "for which no earlier key vouches. Get that key from the store's operator"
            )
        try:
            said = keys[-1].open_note(str(leaf["handover"]))
        except ValueError as error:
            raise ValueError(f"the new key in record {position} is refused, as {error}") from None
        if said != statement(position, str(new)) or new.name != trusted.name:
            raise ValueError(f"the key in record {position} is not the one that was handed over")
        keys.append(new)
    return keys


def open_kept(note: str, latest: Verifier, records: KeyRecords) -> Head:
    """A head by the latest key, or by an earlier one from while that was in use."""
    for position, leaf in records:
        with suppress(ValueError):
            head = Verifier.parse(str(leaf.get("was"))).open_head(note)
            if head.size <= position or "handover" not in leaf:  # then it shows what was lost
                return head
    return latest.open_head(note)


def key_records(store: Store) -> list[tuple[int, dict[str, Any]]]:
    """By an index, so unchecked: for `follow`."""
    sql = """SELECT position, CAST(leaf AS BLOB) FROM records
        WHERE previous IS NULL AND payload IS NULL ORDER BY 1"""
    try:
        leaves = [(position, orjson.loads(line)) for position, line in store.query(sql)]
        return [(position, leaf) for position, leaf in leaves if leaf["kind"] == "key"]
    except (ValueError, LookupError, TypeError):
        raise store.tampered("a record of its keys makes no sense") from None
