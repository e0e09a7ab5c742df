"""The table of nodes. A row counts while its kernel's lease does, and has no text of a process."""

import time
from dataclasses import dataclass

import orjson

from libos.audit.store import Store
from libos.errors import BadInput
from libos.kernel.leases import LIVE

_NODES = f"""SELECT owner, name, resources, drained, serving,
    (SELECT count(*) FROM processes WHERE owner = nodes.owner)
    FROM nodes JOIN leases USING (owner) WHERE owner IN ({LIVE}) ORDER BY name, owner"""


@dataclass(frozen=True)
class Node:
    name: str
    state: str
    """One of "starting", "serving", "draining" and "drained"."""
    processes: int
    resources: dict[str, float]


def listed(store: Store) -> list[Node]:
    states = {(0, 1): "serving", (0, 0): "starting", (1, 1): "draining", (1, 0): "drained"}
    return [
        Node(name, states[drained, serving], count, orjson.loads(resources))
        for _, name, resources, drained, serving, count in store.query(_NODES)
    ]


def drain(store: Store, name: str, drained: bool) -> None:
    """Returns once the node has let go of all its processes, or serves again, or is lost."""
    if name not in (names := [node.name for node in listed(store)]):
        raise BadInput(f"No node is named {name!r}. There are: {', '.join(names) or 'none'}.")
    store.query("UPDATE nodes SET drained = ? WHERE name = ?", (int(drained), name))
    changing = "draining" if drained else "starting"
    while any((node.name, node.state) == (name, changing) for node in listed(store)):
        time.sleep(0.05)


def enter(store: Store, owner: str, name: str, has: object, lacks: object, drained: bool) -> None:
    store.query("DELETE FROM nodes WHERE owner NOT IN (SELECT owner FROM leases)")
    store.query(
        """INSERT INTO nodes VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (owner) DO UPDATE SET lacks = excluded.lacks""",
        (owner, name, orjson.dumps(has).decode(), orjson.dumps(lacks).decode(), int(drained)),
    )


def drained(store: Store) -> dict[str, bool]:
    """By the owner of each node that is alive."""
    sql = f"SELECT owner, drained = 1 FROM nodes WHERE owner IN ({LIVE}) ORDER BY owner"
    return dict(store.query(sql))
