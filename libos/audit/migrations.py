"""The tables of a PostgreSQL store, version by version. sqlite.py says what each is for."""

import os

from psycopg import sql

from libos.audit.server import Connection, Server

_NAME = 'TEXT COLLATE "C"'
MIGRATIONS = (
    f"""
    CREATE TABLE about (version INTEGER NOT NULL, id TEXT NOT NULL, born OID NOT NULL);
    CREATE TABLE turn ();  -- only ever locked: by whoever appends
    CREATE DOMAIN blob AS BYTEA;
    CREATE FUNCTION json_each(list TEXT) RETURNS TABLE (value TEXT) IMMUTABLE ROWS 10
        LANGUAGE SQL AS 'SELECT json_array_elements_text(list::JSON)';
    CREATE TEXT SEARCH DICTIONARY stems (TEMPLATE = snowball, LANGUAGE = english);

    CREATE TABLE records (position BIGINT PRIMARY KEY, previous BIGINT,
        leaf BYTEA NOT NULL, node BYTEA NOT NULL, mac BYTEA NOT NULL, payload BYTEA);
    ALTER TABLE records ALTER payload SET STORAGE EXTERNAL;
    CREATE INDEX ON records (position) WHERE previous IS NULL AND payload IS NULL;
    CREATE FUNCTION refuse() RETURNS TRIGGER LANGUAGE plpgsql
        AS $$ BEGIN RAISE insufficient_privilege USING MESSAGE = 'the log is append-only'; END $$;
    CREATE TRIGGER append_only BEFORE UPDATE OF position, previous, leaf, node, mac
        OR DELETE OR TRUNCATE ON records EXECUTE FUNCTION refuse();
    CREATE TABLE head (one INTEGER PRIMARY KEY CHECK (one = 1), note BYTEA NOT NULL);
    -- It raises no error when another writer came first, as the server would log the statements.
    CREATE FUNCTION follow(place BIGINT, seal BYTEA, rest TEXT, signed BYTEA, bytes BYTEA,
            positions BIGINT[], befores BIGINT[], starts INT[], leaves INT[], payloads INT[])
        RETURNS BOOLEAN SET plan_cache_mode = force_generic_plan LANGUAGE plpgsql AS $$ BEGIN
            IF place IS NOT NULL THEN
                LOCK TABLE turn IN EXCLUSIVE MODE;
                IF (SELECT position = place AND mac = seal FROM records
                    ORDER BY position DESC LIMIT 1) IS NOT TRUE THEN RETURN false;
                END IF;
            END IF;
            INSERT INTO records SELECT a, b, substr(bytes, c + 48, d), substr(bytes, c, 32),
                substr(bytes, c + 32, 16), substr(bytes, c + 48 + d, e)
                FROM unnest(positions, befores, starts, leaves, payloads) it (a, b, c, d, e);
            IF signed IS NOT NULL THEN
                INSERT INTO head VALUES (1, signed) ON CONFLICT (one) DO UPDATE SET note = signed;
            END IF;
            IF rest IS NOT NULL THEN EXECUTE rest; END IF;
            RETURN true;
        END $$;
    CREATE TABLE blobs (digest {_NAME} PRIMARY KEY, data BYTEA NOT NULL);
    ALTER TABLE blobs ALTER data SET STORAGE EXTERNAL;
    CREATE TABLE leases (owner {_NAME} PRIMARY KEY, until TIMESTAMPTZ NOT NULL,
        length INTERVAL NOT NULL, serving BOOLEAN NOT NULL);
    CREATE TABLE nodes (owner {_NAME} PRIMARY KEY, name TEXT NOT NULL, resources TEXT NOT NULL,
        lacks JSONB NOT NULL, drained INTEGER NOT NULL);  -- see cluster/nodes.py
    CREATE TABLE collections ();  -- a row for each `gc`

    CREATE TABLE processes (first BIGINT PRIMARY KEY, pid {_NAME} NOT NULL UNIQUE,
        name {_NAME} NOT NULL, parent {_NAME}, root {_NAME} NOT NULL, top {_NAME} NOT NULL,
        started BIGINT NOT NULL, state {_NAME} NOT NULL, owner {_NAME}, wake BIGINT,
        last BIGINT NOT NULL, steps BIGINT NOT NULL) WITH (fillfactor = 70);
    CREATE INDEX ON processes USING spgist (name);  -- a b-tree would refuse a long one
    CREATE INDEX ON processes (first) WHERE state NOT IN ('done', 'failed', 'killed');
    CREATE INDEX ON processes (root) WHERE parent IS NOT NULL;
    CREATE INDEX ON processes (owner) WHERE owner IS NOT NULL;
    CREATE INDEX ON processes (wake) WHERE wake IS NOT NULL;
    CREATE TABLE requests (id {_NAME} PRIMARY KEY, pid {_NAME} NOT NULL);
    CREATE INDEX ON requests (pid);
    CREATE TABLE objects (position BIGINT PRIMARY KEY, world {_NAME} NOT NULL,
        name {_NAME} NOT NULL, version BIGINT NOT NULL, UNIQUE (world, name, version));
    CREATE TABLE words (position BIGINT PRIMARY KEY, terms TEXT[] NOT NULL);
    CREATE INDEX ON words USING gin (terms);
    CREATE TABLE types (digest {_NAME} PRIMARY KEY, position BIGINT NOT NULL);
    CREATE TABLE stains (path {_NAME} NOT NULL, label {_NAME} NOT NULL, pid {_NAME} NOT NULL);
    CREATE UNIQUE INDEX ON stains (md5(path), label, pid);
    CREATE INDEX ON stains USING spgist (path);
    CREATE TABLE tallies (id {_NAME}, stretch BIGINT, until BIGINT NOT NULL, mac BYTEA NOT NULL,
        data BYTEA NOT NULL, PRIMARY KEY (id, stretch));
    CREATE INDEX ON tallies (until);
    CREATE TABLE born ();  -- made last, so that restoring a dump gives it another OID
    """,
)


def migrate(server: Server, db: Connection, role: str | None = None) -> tuple[int, int]:
    """Create or upgrade a store, all or nothing, and let `role` use it. Returns both versions."""
    schema = sql.Identifier(server.schema)
    with db.transaction():
        db.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        db.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", (server.schema,))
        if found := server.version(db):
            db.execute("LOCK TABLE turn")
        elif not db.execute("SELECT to_regnamespace(%s)", (server.schema,)).fetchall()[0][0]:
            db.execute(sql.SQL("CREATE SCHEMA {}").format(schema))
        for version, statements in enumerate(MIGRATIONS[found:], found + 1):
            db.execute(statements)
            if version == 1:
                about = "INSERT INTO about VALUES (0, %s, 'born'::regclass)"
                db.execute(about, (os.urandom(8).hex(),))
            db.execute("UPDATE about SET version = %s", (version,))
        if role:
            grants = sql.SQL(
                """GRANT USAGE ON SCHEMA {0} TO {1};
                GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {0} TO {1};
                REVOKE UPDATE, DELETE ON records FROM {1}; GRANT UPDATE (payload) ON records TO {1};
                REVOKE INSERT, UPDATE, DELETE ON about FROM {1}"""
            )
            db.execute(grants.format(schema, sql.Identifier(role)))
    return found, max(found, len(MIGRATIONS))
