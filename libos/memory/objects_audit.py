"""Rebuilding the indexes of objects from their records, to compare."""

from libos.audit.records import Records
from libos.audit.store import WORDS
from libos.memory.objects import Found, row_of, value_of, words_of

_DIFFERENCE = "SELECT * FROM {} EXCEPT SELECT * FROM {} LIMIT 1"


def check(records: Records, positions: list[int]) -> None:
    """`positions` are those of all versions. The connection keeps temporary tables."""
    store = records.store
    store.query("CREATE TEMP TABLE fresh_objects AS SELECT * FROM objects WHERE 0")
    store.query(f"CREATE VIRTUAL TABLE temp.fresh_words USING {WORDS}")
    store.query("CREATE VIRTUAL TABLE temp.terms USING fts5vocab(main, words, instance)")
    store.query("CREATE VIRTUAL TABLE temp.fresh_terms USING fts5vocab(fresh_words, instance)")
    for position in positions:
        leaf, said = records.read(position)
        found = Found(position, leaf, said["name"])
        store.query("INSERT INTO fresh_objects VALUES (?, ?, ?, ?)", row_of(found))
        if not found.deleted:
            words = words_of(found, value_of(records, found))
            store.query("INSERT INTO fresh_words (rowid, space, text) VALUES (?, ?, ?)", words)
    for table in ("objects", "terms"):
        for pair in ((table, f"fresh_{table}"), (f"fresh_{table}", table)):
            if store.query(_DIFFERENCE.format(*pair)):
                raise store.tampered("its index of objects differs from the records")
