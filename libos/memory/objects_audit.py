"""Rebuilding the indexes of objects from their records, to compare."""

from collections.abc import Iterator

from libos.audit.records import Records
from libos.audit.store import Words
from libos.memory.objects import Found, row_of, value_of, words_of


def check(records: Records, positions: list[int]) -> None:
    """`positions` are those of all versions."""
    store = records.store
    fault = store.tampered("its index of objects differs from the records")
    [(count,)] = store.query("SELECT count(*) FROM objects")

    def rebuilt() -> Iterator[Words]:
        left = count
        for position in positions:
            found = found_at(records, position)
            rows = [row_of(found)] if found.name else []
            if store.query("SELECT * FROM objects WHERE position = ?", [position]) != rows:
                raise fault
            left -= len(rows)
            if not found.deleted:
                yield words_of(found, value_of(records, found))
        if left:
            raise fault

    if not store.has_just_words(rebuilt()):
        raise fault


def found_at(records: Records, position: int) -> Found:
    """An erased version has a name, and so a row, only while it hides one that has that name."""
    leaf, said = records.read_or(position, None)
    if said:
        return Found(position, leaf, said["name"])
    sql = "SELECT name FROM objects WHERE position = ?"
    rows = records.store.query(sql, [leaf.get("follows", 0)])
    return Found(position, leaf, rows[0][0] if rows else "", erased=True)
