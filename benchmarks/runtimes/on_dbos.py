"""DBOS on SQLite or PostgreSQL: a workflow whose steps are the payments."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager

import psycopg
from dbos import DBOS

from benchmarks.lap import Tally, pay, pay_async
from benchmarks.timing import expect

CONFIG = {"name": "bench", "log_level": "ERROR", "enable_otlp": False}
CONFIG["db_engine_kwargs"] = {"pool_pre_ping": False}  # no connection goes stale here


def configure(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")  # faster than its default, and the file keeps it
    # SQLite has one writer: more connections only sleep on its lock.
    DBOS(config={**CONFIG, "system_database_url": f"sqlite:///{path}", "sys_db_pool_size": 1})


@contextmanager
def sides(folder, url=None):
    path, tally = folder / "dbos.db", Tally()
    DBOS(config={**CONFIG, "system_database_url": url}) if url else configure(path)
    step, step_async = DBOS.step()(pay), DBOS.step()(pay_async)

    # A workflow's arguments are stored, so the lap can't be one.
    @DBOS.workflow()
    def agent():
        lap = tally.lap
        lap.line()
        for order in lap.orders:
            step(**order)
        lap.line()

    @DBOS.workflow()
    async def agent_async():
        lap = tally.lap
        await lap.line_async()
        for order in lap.orders:
            await step_async(**order)
        await lap.line_async()

    with asyncio.Runner() as loop:
        DBOS.launch()
        try:
            yield {
                "DBOS": tally(lambda lap: lap.on_threads(agent)),
                "DBOS, async": tally(lambda lap: loop.run(lap.on_tasks(agent_async))),
            }
        finally:
            DBOS.destroy()
    with closing(psycopg.connect(url) if url else sqlite3.connect(path)) as db:
        table = "dbos.operation_outputs" if url else "operation_outputs"
        (found,) = db.execute(f"SELECT count(*) FROM {table}").fetchone()
        expect("DBOS's recorded results", found, tally.calls)
        if not url:
            expect("DBOS's journal", db.execute("PRAGMA journal_mode").fetchone(), ("wal",))


@contextmanager
def starters(folder):
    """The ways to start an empty workflow and have its result, as functions of how many times."""
    path, results = folder / "workflows.db", []
    configure(path)

    @DBOS.workflow()
    def echo(goal):
        return goal

    def direct(count):
        results.extend(echo(str(n)) == str(n) for n in range(count))

    def by_handle(count):
        handles = (DBOS.start_workflow(echo, str(n)) for n in range(count))
        results.extend(handle.get_result() == str(n) for n, handle in enumerate(handles))

    DBOS.launch()
    try:
        yield {"DBOS": direct, "DBOS, by handle": by_handle}
    finally:
        DBOS.destroy()
    with closing(sqlite3.connect(path)) as db:
        sql = "SELECT count(*) FROM workflow_status WHERE status = 'SUCCESS'"
        expect("DBOS's finished workflows", db.execute(sql).fetchone(), (len(results),))
    expect("DBOS's results", set(results), {True})
