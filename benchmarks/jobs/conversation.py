"""What a growing conversation leaves on disk. The server is scripted: no model runs."""

import asyncio
import os
import random
import sqlite3
import string
from contextlib import closing
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END
from langgraph.types import Command

import libos
from benchmarks.runtimes.on_langgraph import looping, new_thread
from benchmarks.runtimes.on_libos import check_log
from benchmarks.table import Row, megabytes, times, verdict
from benchmarks.timing import expect
from tests.scripted_model import ScriptedModel

TURNS, BYTES, TARGET = 1000, 200, 2_000_000
MODEL = "openai:scripted"


def run(folder):
    dice = random.Random(0)
    messages = [
        {"role": role, "content": "".join(dice.choices(string.ascii_letters, k=BYTES))}
        for _ in range(TURNS)
        for role in ("user", "assistant")
    ]
    peak = asyncio.run(on_libos(folder / "libos", messages))
    ours = size(folder / "libos")
    with libos.Kernel(home=folder / "libos") as kernel:
        check_log(kernel, TURNS)
    their_peak = on_langgraph(folder / "langgraph", [message["content"] for message in messages])
    theirs = size(folder / "langgraph")

    def row(work, ours, theirs):
        peer = f"{megabytes(theirs)} (LangGraph, `DeltaChannel`)"
        return Row(work, megabytes(ours), peer, times(theirs / ours))

    closed = row(f"{TURNS:,} turns of {BYTES} bytes each way, scripted server", ours, theirs)
    yield closed._replace(target=f"≤ {megabytes(TARGET)}", result=verdict(ours <= TARGET))
    yield row("The same, peak while open", peak, their_peak)


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


async def on_libos(home, messages):
    os.environ["OPENAI_API_KEY"] = "scripted"  # so that a real key is not sent, even to loopback
    conversation, peak = [], 0
    with ScriptedModel(reply["content"] for reply in messages[1::2]) as server:
        async with (
            libos.Kernel(home=home) as kernel,
            kernel.attach("chat", grants=[{"op": "model", "target": MODEL}]) as proc,
        ):
            for question in messages[::2]:
                conversation.append(question)
                reply = await proc.model(conversation)
                expect("messages sent", server.requests.pop().body["messages"], conversation)
                conversation.append(reply.message)
                peak = max(peak, size(home))
    expect("conversation", conversation, messages)
    return peak


def extend(messages, writes):
    return [*messages, *(message for write in writes for message in write)]


class Chat(TypedDict):
    # It is smallest when it never takes a snapshot of the whole list.
    messages: Annotated[list, DeltaChannel(extend, snapshot_frequency=10 * TURNS)]


def on_langgraph(home, messages):
    """Bare texts, as it would store each dict as a larger message object."""
    home.mkdir()
    peak = 0

    def turn(state):
        nonlocal peak
        peak, at = max(peak, size(home)), len(state["messages"])
        after = END if at + 2 == len(messages) else "step"
        return Command(update={"messages": messages[at : at + 2]}, goto=after)

    with closing(sqlite3.connect(home / "chat.db", check_same_thread=False)) as db:
        graph, thread = looping(Chat, turn, SqliteSaver(db)), new_thread(TURNS)
        graph.invoke({"messages": []}, thread, durability="sync")
        expect("LangGraph's conversation", graph.get_state(thread).values["messages"], messages)
        return max(peak, size(home))
