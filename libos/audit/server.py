"""A PostgreSQL server as a URL names it: connecting, and explaining errors with no password."""

import os
import re
import time
from typing import Any
from urllib.parse import quote, unquote

from libos import limits
from libos.capabilities.durations import parse_duration
from libos.errors import BadInput, StoreError

try:
    import psycopg as psycopg
except ImportError:
    raise BadInput("A PostgreSQL store needs psycopg: pip install 'libos[postgres]'.") from None

Connection = psycopg.Connection[Any]
_FORM = "Write postgresql://USER:PASSWORD@HOST/DATABASE, with @ : / and % in a password as %XX."
_STORE = re.compile(r"(?<=[?&])store=([^&]*)&?")
_TABLES = """SELECT quote_ident(relname), pg_has_role(relowner, 'USAGE') FROM pg_class
    WHERE relnamespace = to_regnamespace(%s) AND relkind = 'r'
    AND relname NOT IN ('about', 'turn', 'head', 'leases', 'requests', 'nodes', 'collections')
    ORDER BY 1"""
_OLDER = """SELECT 1 FROM pg_stat_activity WHERE datname = current_database()
    AND pid != pg_backend_pid() AND greatest(age(backend_xmin), age(backend_xid)) >= age(%s::xid)"""
_LEFT = (
    "PostgreSQL keeps copies in its logs, statistics, replicas and backups until they are "
    "replaced. On each other machine of this store, run `agentctl audit erase --yes`."
)


def _seconds(variable: str, usual: float) -> float:
    try:
        return parse_duration(os.environ[variable]) / 1000 if os.environ.get(variable) else usual
    except BadInput as error:
        raise BadInput(f"{variable}: {error}.") from None


class Server:
    def __init__(self, url: str) -> None:
        """`?store=NAME` picks one of several stores in a database. Each is a schema."""
        names = _STORE.findall(url := url.strip())
        if len(names) > 1 or not re.fullmatch("[a-z0-9_]{1,40}", names[0] if names else "a"):
            raise BadInput("In the database's URL, store= takes 1 to 40 of a-z, 0-9 and _, once.")
        self.schema = "_".join(["libos", *names])
        self.lease = _seconds("LIBOS_LEASE", limits.LEASE_SECONDS)
        self.patience = _seconds("LIBOS_DATABASE_WAIT", limits.DATABASE_WAIT_SECONDS)
        try:
            # With a bare @ or / in it, part of a password would pass for a host or a database.
            authority = re.match("postgres(?:ql)?://[^/?]*", url)
            if not authority or url.count("@") != min(1, authority[0].count("@")):
                raise psycopg.ProgrammingError
            self._parts: Any = psycopg.conninfo.conninfo_to_dict(_STORE.sub("", url).rstrip("?&"))
        except (psycopg.Error, ValueError):  # which would quote it
            raise BadInput(f"The database's URL can't be read. {_FORM}") from None
        self._name = "".join(f"?store={name}" for name in names)

    def __str__(self) -> str:
        host, port, name = (self._parts.get(part, "") for part in ("host", "port", "dbname"))
        return (
            f"postgresql://{quote(host, safe='.,')}{f':{port}' if port else ''}/{name}{self._name}"
        )

    def connect(self) -> Connection:
        """Raises psycopg's own errors."""
        silence = str(int(self.lease * 1000))
        usual = {"connect_timeout": 5, "keepalives_idle": 5, "tcp_user_timeout": silence}
        fixed = {"client_encoding": "UTF8", "autocommit": True, "prepare_threshold": None}
        db = psycopg.connect(**{"application_name": "libos", **usual, **self._parts, **fixed})
        try:
            # A node that freezes with the log's lock loses it before its lease runs out. Plans are
            # kept, so they must not rest on a table's being small.
            db.execute(
                f"""SET search_path = {self.schema}, pg_temp;
                SET enable_seqscan = off; SET jit = off;
                SET idle_in_transaction_session_timeout = {int(self.lease * 500)};
                SET tcp_user_timeout = {int(self.lease * 500)};
                SET default_transaction_isolation = 'read committed';
                SELECT set_config('synchronous_commit', 'on', false)
                    WHERE current_setting('synchronous_commit') = 'off'"""
            )
        except BaseException:
            db.close()
            raise
        return db

    def has_store(self) -> bool:
        try:
            with self.connect() as db:
                return self.version(db) > 0
        except psycopg.Error as error:
            raise StoreError(self.explain(error)) from None

    def ask(self, sql: str) -> Any:
        """One row, by a connection of its own."""
        try:
            with self.connect() as db:
                return db.execute(sql).fetchone()
        except psycopg.Error as error:
            raise StoreError(self.explain(error)) from None

    def scrub(self) -> list[str]:
        """Rewrite the tables without their dead rows. Returns where those may still be."""
        try:
            with self.connect() as db:
                tables = dict(db.execute(_TABLES, (self.schema,)).fetchall())
                names = ", ".join(f"{self.schema}.{name}" for name in tables)
                if not all(tables.values()):
                    return [f"The old rows stay until their owner runs: VACUUM FULL {names}", _LEFT]
                [(now,)] = db.execute("SELECT pg_current_xact_id()::xid::text").fetchall()
                deadline = time.monotonic() + limits.GC_WAIT_SECONDS
                while db.execute(_OLDER, (now,)).fetchall():  # for which a rewrite would keep them
                    if time.monotonic() > deadline:
                        raise StoreError("Another program is still reading the database as it was.")
                    time.sleep(0.02)
                db.execute(f"SET enable_seqscan = on; SET lock_timeout = {int(self.lease * 250)}")
                db.execute(f"VACUUM (FULL, ANALYZE) {names}")
        except psycopg.Error as error:
            raise StoreError(self.explain(error)) from None
        return [_LEFT]

    def version(self, db: Connection) -> int:
        """0 where there is no store."""
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = %s AND tablename = 'about'"
        if not db.execute(sql, (self.schema,)).fetchall():
            return 0
        return int(db.execute(f"SELECT version FROM {self.schema}.about").fetchall()[0][0])

    def explain(self, error: psycopg.Error) -> str:
        """A server's further lines can quote a statement, and so a payload."""
        said = (error.diag.message_primary or str(error)).strip().partition("\n")[0]
        if password := self._parts.get("password"):
            said = said.replace(password, "***").replace(unquote(password), "***")
        return (
            f"The store at {self} can't be used: {said.rstrip('.')}. Check the server and the URL."
        )
