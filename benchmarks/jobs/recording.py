"""A chat through the OpenAI SDK, recorded and replayed. The server is scripted: no model runs."""

import itertools

import openai
import vcr

import libos
from benchmarks.table import Row, duration, faster, times
from benchmarks.timing import expect, race, timed
from libos.adapters.recording import recording
from tests.scripted_model import ScriptedModel

TURNS, TEXT = 30, "word " * 40
VCR = {"match_on": ["method", "path", "body"], "filter_headers": ["authorization"]}


def chat(client):
    messages = []
    for _ in range(TURNS):
        messages.append({"role": "user", "content": TEXT})
        events = client.chat.completions.create(model="scripted", messages=messages, stream=True)
        reply = "".join(event.choices[0].delta.content or "" for event in events)
        expect("reply", reply, TEXT)
        messages.append({"role": "assistant", "content": reply})


def run(folder):
    numbers, last = itertools.count(), {}

    async def program(proc, goal):
        with recording(proc):
            chat(client)

    def record_ours():
        with kernel.attach("chat") as proc, recording(proc):
            chat(client)
        last["pid"] = proc.pid

    def record_theirs():
        last["file"] = str(folder / f"{next(numbers)}.yaml")
        with vcr.use_cassette(last["file"], **VCR):
            chat(client)

    def replay_ours():
        expect("steps", kernel.replay(last["pid"], program).steps, TURNS)

    def replay_theirs():
        with vcr.use_cassette(last["file"], record_mode="none", **VCR) as cassette:
            chat(client)
        expect("replies played", cassette.play_count, TURNS)

    def per_call(sides):
        return race({name: lambda f=f: timed(f)[0] / TURNS for name, f in sides.items()}, rounds=7)

    with ScriptedModel([TEXT] * TURNS * 3 * 8) as server, libos.Kernel(home=folder) as kernel:
        client = openai.OpenAI(api_key="scripted")
        live = per_call({"libos": record_ours, "vcrpy": record_theirs, "SDK": lambda: chat(client)})
        asked = len(server.requests)
        again = per_call({"libos": replay_ours, "vcrpy": replay_theirs})
        expect("requests during replays", len(server.requests) - asked, 0)

    work, ours = f"Streamed SDK call in a chat of {TURNS} turns", live["libos"]
    bare = f"{duration(live['SDK'])} (the SDK alone)"
    yield Row(f"{work}, recorded", duration(ours), bare, f"{times(ours / live['SDK'])} as long")
    yield faster("The same, against a recorder", {"libos": ours}, {"vcrpy": live["vcrpy"]})
    yield faster("The same, replayed", {"libos": again["libos"]}, {"vcrpy": again["vcrpy"]})
