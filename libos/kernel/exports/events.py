"""A record as an event for a SIEM. It runs inside a job."""

from datetime import UTC, datetime, timedelta
from typing import Any

from libos.audit.records import Leaf
from libos.kernel.questions.terms import Reader

NAMED = ("tool", "model", "code", "spawn", "send", "register")
"""The ops whose target is a name. Any other's can hold data, as a path, URL or command does."""


def timestamp(milliseconds: int) -> str:
    time = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=milliseconds)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def event(reader: Reader, position: int, leaf: Leaf, payload: bytes | None, content: bool) -> Leaf:
    """The leaf, which holds no content, and what a reader would miss in it."""
    found: dict[str, Any] = {"position": position, **leaf}
    if "pid" not in leaf:
        return found
    found |= {"timestamp": timestamp(leaf["time"]), "name": reader.name(leaf["pid"])}
    found |= {"invented": 1} if reader.is_invented(leaf["pid"]) else {}
    if content:
        found["context"] = reader.origin(leaf["pid"]).actor.context
    kind = leaf["kind"]
    wanted = "payload" in leaf and (content or kind != "outcome")
    if (value := reader.value(position, payload) if wanted else None) is None:
        return found
    if kind == "call":
        op, target, args = reader.actions(leaf, value)[0]
        found |= {"target": target} if content or op in NAMED else {}
        found |= {"args": args} if content else {}
    elif kind == "outcome":
        found["result"] = value[0]
    elif kind in ("start", "goal") and content:
        found["goal"] = value if kind == "goal" else value["goal"]
    elif isinstance(value, dict) and "by" in value:
        found["person"] = value["by"]
        found |= {"note": value["note"]} if content and value.get("note") else {}
    return found
