"""Who is alive, across machines: an owner keeps renewing a lease, by the database's own clock.

A lease only says when others may take over. What keeps the old owner out is its epoch in the log.
The same connection listens for other writers' news.
"""

import select
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from libos import limits
from libos.audit.postgres import PostgresStore
from libos.audit.server import Connection, psycopg
from libos.audit.store import Disconnected
from libos.kernel.owners import Owners

_RENEW = """INSERT INTO leases VALUES (%(owner)s, now() + %(length)s, %(length)s, %(serving)s)
    ON CONFLICT (owner) DO UPDATE SET until = excluded.until, serving = excluded.serving"""
# Nobody could renew while the server was down.
LIVE = """SELECT owner FROM leases
    WHERE clock_timestamp() < greatest(until, pg_postmaster_start_time() + length)"""


class Leases(Owners):
    def __init__(self, store: PostgresStore) -> None:
        super().__init__(store.home)
        self._store, self._length = store, store.server.lease
        self._news = 0
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._db: Connection | None = None
        self._keeper: threading.Thread | None = None
        self._renewed, self._servers = float("-inf"), 0
        self._known: dict[str, float] = {}  # when each owner was last found alive

    def enrol(self) -> str:
        token = super().enrol()
        self._keep()
        if time.monotonic() - self._renewed > self._length / 2:
            try:
                self._renew()
            except psycopg.Error as error:
                raise Disconnected(self._store.server.explain(error)) from None
        return token

    def holds(self) -> bool:
        if time.monotonic() - self._renewed < self._length:
            return True
        with suppress(psycopg.Error):
            self._renew()
        return False

    def alive(self, token: str | None) -> bool:
        if not token or self._died_here(token):
            return False
        if time.monotonic() - self._known.get(token, float("-inf")) > limits.TICK_SECONDS:
            live = self._store.query(LIVE)
            self._known = dict.fromkeys((owner for (owner,) in live), time.monotonic())
        return token in self._known

    def _died_here(self, token: str) -> bool:
        """On its own machine that is known at once."""
        return token.isalnum() and (self._folder / token).exists() and not super().alive(token)

    @contextmanager
    def serving(self) -> Iterator[None]:
        self._servers, self._renewed = self._servers + 1, float("-inf")
        try:
            self.enrol()
            yield
        finally:
            self._servers -= 1
            with suppress(psycopg.Error):
                self._renew()

    def is_served(self) -> bool:
        servers = self._store.query(f"{LIVE} AND serving")
        return not all(self._died_here(owner) for (owner,) in servers)

    def unplaced(self, pid: str) -> dict[str, str]:
        sql = f"""SELECT name, lacks ->> ?::TEXT FROM ({LIVE} AND serving) live
            LEFT JOIN nodes USING (owner) ORDER BY name"""
        rows = self._store.query(sql, (pid,))
        return dict(rows) if all(what for _, what in rows) else {}

    def news(self) -> object:
        """Once a second too, in case a notification was lost with a connection."""
        self._keep()
        return self._news, time.monotonic() // 1

    def bury(self, token: str) -> None:
        self._known.pop(token, None)
        with suppress(psycopg.Error):
            sql = "DELETE FROM leases WHERE owner = %s AND (%s OR until < now())"
            self._execute(sql, (token, token == self.mine or self._died_here(token)))
            super().bury(token)

    def leave(self) -> None:
        with self._lock:
            if self.mine:
                self.bury(self.mine)
            if self._db:
                self._db.close()
            self.disown()

    def disown(self) -> None:
        """After fork() the connection is still the parent's, so it is dropped and not closed."""
        super().disown()
        self._reset()

    def _renew(self) -> None:
        with self._lock:
            began, length = time.monotonic(), timedelta(seconds=self._length)
            if self.mine:
                lease = {"owner": self.mine, "length": length, "serving": self._servers > 0}
                self._execute(_RENEW, lease)
                self._renewed = began

    def _execute(self, sql: str, values: Any) -> None:
        with self._lock:
            self._connection().execute(sql, values)

    def _connection(self) -> Connection:
        if self._db is None or self._db.closed:
            self._db = self._store.server.connect()
            self._db.add_notify_handler(self._hear)
            self._db.execute(f"LISTEN {self._store.server.schema}")
            self._hear()
        return self._db

    def _hear(self, _: object = None) -> None:
        self._news += 1

    def _keep(self) -> None:
        if self._keeper is None:
            self._keeper = threading.Thread(target=self._listen, name="libos-lease", daemon=True)
            self._keeper.start()

    def _listen(self) -> None:
        me, lock = threading.current_thread(), self._lock
        while True:
            try:
                with lock:
                    if self._keeper is not me:
                        return
                    if time.monotonic() - self._renewed > self._length / 4:
                        self._renew()
                    link = self._connection().pgconn
                    link.consume_input()
                    while link.notifies():
                        self._hear()
                    (poll := select.poll()).register(link.socket, select.POLLIN)
                poll.poll(min(self._length / 8, 0.5) * 1000)
            except psycopg.Error:
                time.sleep(0.1)
