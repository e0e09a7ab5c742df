"""Rebuilding the indexes of objects from their records, to compare."""

from collections.abc import Iterator

from libos.audit.records import Records
from libos.audit.store import Words
from libos.memory.objects import Found, row_of, value_of, words_of


def check(records: Records, positions: list[int]) -> None:
    """`positions` are those of all versions."""
    store = records.store
    fault = store.tampered("its index of objects differs from the records")

    def rebuilt() -> Iterator[Words]:
        for position in positions:
            leaf, said = records.read(position)
            found = Found(position, leaf, said["name"])
            if store.query("SELECT * FROM objects WHERE position = ?", [position]) != [
                row_of(found)
            ]:
                raise fault
            if not found.deleted:
                yield words_of(found, value_of(records, found))

    [(count,)] = store.query("SELECT count(*) FROM objects")
    if count != len(positions) or not store.has_just_words(rebuilt()):
        raise fault
