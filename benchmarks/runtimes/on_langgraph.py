"""LangGraph at its leanest: one node that loops, and a counter as the whole state."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager
from typing import TypedDict
from uuid import uuid4

import aiosqlite
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

from benchmarks.lap import Tally, pay, pay_async
from benchmarks.timing import expect


class State(TypedDict):
    done: int
    receipt: str


def looping(state, node, saver):
    return StateGraph(state).add_node("step", node).add_edge(START, "step").compile(saver)


def new_thread(steps):
    return {"configurable": {"thread_id": uuid4().hex}, "recursion_limit": steps + 2}


def blocking(saver, lap):
    def step(state):
        done = state["done"]
        if done in (0, len(lap.orders)):
            lap.line()
        if done == len(lap.orders):
            return Command(goto=END)
        return Command(update={"done": done + 1, "receipt": pay(**lap.orders[done])}, goto="step")

    graph, steps = looping(State, step, saver), len(lap.orders)
    lap.on_threads(lambda: graph.invoke({"done": 0}, new_thread(steps), durability="sync"))


async def awaiting(saver, lap):
    async def step(state):
        done = state["done"]
        if done in (0, len(lap.orders)):
            await lap.line_async()
        if done == len(lap.orders):
            return Command(goto=END)
        receipt = await pay_async(**lap.orders[done])
        return Command(update={"done": done + 1, "receipt": receipt}, goto="step")

    graph, steps = looping(State, step, saver), len(lap.orders)
    await lap.on_tasks(lambda: graph.ainvoke({"done": 0}, new_thread(steps), durability="sync"))


@contextmanager
def sides(folder):
    path, tally = folder / "langgraph.db", Tally()

    async def connect():
        return AsyncSqliteSaver(await aiosqlite.connect(path))

    with asyncio.Runner() as loop, closing(sqlite3.connect(path, check_same_thread=False)) as db:
        saver, async_saver = SqliteSaver(db), loop.run(connect())
        try:
            yield {
                "LangGraph": tally(lambda lap: blocking(saver, lap)),
                "LangGraph, async": tally(lambda lap: loop.run(awaiting(async_saver, lap))),
            }
        finally:
            loop.run(async_saver.conn.close())
        (found,) = db.execute("SELECT count(*) FROM writes WHERE channel = 'receipt'").fetchone()
        expect("LangGraph's recorded results", found, tally.calls)
        expect("LangGraph's journal", db.execute("PRAGMA journal_mode").fetchone(), ("wal",))
