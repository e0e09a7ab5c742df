"""The disk under a real SQLite store: it knows what is committed, and what of that is synced.

A power cut keeps the write-ahead file up to its last sync, and any number of the bytes after that.
"""

import os
import sqlite3
from contextlib import closing, suppress

from libos.audit.sqlite import SqliteStore
from libos.errors import StoreError
from tests.simulation import machine as fake

disk = None
_connect = sqlite3.connect
_ANY = "SELECT 1 FROM records WHERE position = ?"
_NEW = "SELECT position, leaf, payload FROM records WHERE position >= ? ORDER BY position"


class Disk:
    def __init__(self, home, latency, point, on_commit):
        """`point` is told of each place where a fault can strike, and `on_commit` of new rows."""
        global disk
        disk = self
        self.file, self.wal = home / "log.db", home / "log.db-wal"
        self.latency, self.point, self.on_commit = latency, point, on_commit
        self.rows = []  # as they were committed
        self.times = []  # of each one's commit
        self.durable = 0  # how many are synced
        self.slowest = 0.0  # the longest that a row has waited for its sync, with no fault between
        self.troubled = 0.0  # when the latest fault ended
        self.full_until = 0.0
        self.connections = []
        self._synced = None, 0  # the salt that tells write-ahead files apart, and a length

    def committed(self, query):
        rows = query(_NEW, (len(self.rows),))
        self.rows += rows
        self.times += [fake.machine.now] * len(rows)
        self.on_commit(rows)

    def sync(self, descriptor):
        self.point("before sync")
        stat, count = os.fstat(descriptor), len(self.rows)
        salt = os.pread(descriptor, 8, 16)
        fake.machine.park(self.latency)
        if stat.st_nlink:  # else it is a file that SQLite has since removed
            self._synced = max(self._synced, (salt, stat.st_size), key=lambda it: _size(it, salt))
            self.mark_durable(count)
        self.point("after sync")

    def mark_durable(self, count):
        if count > self.durable and self.times[self.durable] > self.troubled:
            self.slowest = max(self.slowest, fake.machine.now - self.times[self.durable])
        self.durable = max(self.durable, count)

    def lose_power(self, rng):
        """Once every node is dead. Returns how many records are lost."""
        if not self.wal.exists():
            self.unplug()
            return 0
        data, wal = self.file.read_bytes(), self.wal.read_bytes()
        self.unplug()
        synced = min(_size(self._synced, wal[16:24]), len(wal))
        for file in self.file.parent.glob("log.db*"):  # which a dead node may still have locked
            file.unlink()
        self.file.write_bytes(data)
        self.wal.write_bytes(wal[: rng.choice([synced, rng.randint(synced, len(wal))])])
        left = 0
        with closing(_connect(self.file, timeout=0)) as db:
            if db.execute("PRAGMA user_version").fetchall() != [(0,)]:
                [(left,)] = db.execute("SELECT count(*) FROM records")
        if left < self.durable:
            raise AssertionError(f"The fake disk kept {left} of {self.durable} synced records")
        lost, self.durable, self._synced = len(self.rows) - left, left, (None, 0)
        del self.rows[left:], self.times[left:]
        return lost

    def unplug(self):
        while self.connections:
            self.connections.pop().close()

    def contents(self):
        """Every byte of the store. Nobody may be using it."""
        return b"".join(it.read_bytes() for it in self.file.parent.rglob("*") if it.is_file())


def _size(synced, salt):
    return synced[1] if synced[0] == salt else 0


def _open(path, **options):
    db = _connect(path, **options | {"timeout": 0})  # to wait in C would stop every thread

    def roll_back():
        with suppress(sqlite3.ProgrammingError):  # it is closed
            db.rollback()

    if path == disk.file:
        db.execute("PRAGMA page_size = 1024")  # of a new store, which is then cheaper to copy
        disk.connections.append(db)
        fake.machine.node.on_death.append(roll_back)
    return db


def install():
    init, commit, close = SqliteStore.__init__, SqliteStore.commit, SqliteStore.close

    def opening(store, place):
        fake.machine.node.kept.append(store)
        init(store, place)
        store.lock.contested = True

    def committing(store):
        if not (store.writing and store.query(_ANY, (len(disk.rows),))):
            return commit(store)
        disk.point("before commit")
        if fake.machine.now < disk.full_until:
            if fake.machine.order.random() < 0.3:  # someone makes room at once
                disk.full_until = fake.machine.now
            raise StoreError("The store can't be used: database or disk is full.")
        commit(store)
        disk.committed(store.query)
        return disk.point("after commit")

    def closing_store(store):
        close(store)
        if not disk.wal.exists():  # the last connection has moved it all into the synced file
            disk.mark_durable(len(disk.rows))

    sqlite3.connect = _open
    os.fdatasync = lambda descriptor: disk.sync(descriptor)
    os.fsync = lambda _: None
    SqliteStore.__init__, SqliteStore.commit, SqliteStore.close = opening, committing, closing_store
