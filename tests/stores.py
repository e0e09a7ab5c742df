"""Getting at a store from outside libos, whether it is in SQLite or in PostgreSQL."""

import os
import sqlite3
from contextlib import closing


def _server():
    from libos.audit.server import Server

    return Server(os.environ["LIBOS_DATABASE_URL"]).connect()


def on_postgres():
    return bool(os.environ.get("LIBOS_DATABASE_URL"))


def variable():
    """For a child that inherits nothing."""
    return {"LIBOS_DATABASE_URL": os.environ.get("LIBOS_DATABASE_URL", "")}


def another(name):
    """The `database` of a second store of the same kind."""
    return os.environ["LIBOS_DATABASE_URL"] + name if on_postgres() else ""


def alter(home, script):
    """Run SQL as the owner of the tables. One statement with no `;` gives its rows."""
    if not on_postgres():
        with closing(sqlite3.connect(home / "log.db")) as db, db:
            return db.executescript(script) if ";" in script else db.execute(script).fetchall()
    with _server() as db:
        db.execute("SET session_replication_role = replica")  # in which no trigger fires
        done = db.execute(script)
        return done.fetchall() if done.description else []


def own_folder(home):
    """Where the key and the caches are."""
    return home / "stores" / alter(home, "SELECT id FROM about")[0][0] if on_postgres() else home


def table_files(home):
    if not on_postgres():
        return [*home.glob("log.db*")]
    sql = """WITH own AS (SELECT oid, reltoastrelid FROM pg_class
            WHERE relnamespace = current_schema()::regnamespace)
        SELECT current_setting('data_directory') || '/' || pg_relation_filepath(oid)
        FROM (SELECT oid FROM own UNION SELECT reltoastrelid FROM own) it"""
    alter(home, "CHECKPOINT")
    return [home / path for (path,) in alter(home, sql) if path]


def tables(home):
    """Every byte of the database. PostgreSQL cuts up long values, so each is also added whole."""
    found = [path.read_bytes() for path in table_files(home)]
    if on_postgres():
        sql = "SELECT leaf || coalesce(payload, '') FROM records UNION ALL SELECT data FROM blobs"
        found += [value for (value,) in alter(home, sql)]
    assert found
    return b"".join(found)


def stored(home):
    """Every byte of a store: its database, and all else in its folder."""
    files = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    return files + tables(home) if on_postgres() else files
