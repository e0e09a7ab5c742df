"""The store's secrets: what signs heads, and what seals records.

A rotation replaces both. Earlier seal keys stay, each for the records of its own time alone.
The new file waits as `key.next` until the record that names it is durable.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, TypeVar

import orjson

from libos.audit.notes import Signer, Verifier
from libos.audit.store import Store
from libos.audit.succession import key_records
from libos.errors import StoreError, Tampered

T = TypeVar("T")
KEY_FILE, NEXT_FILE = "key", "key.next"
NO_RECORD = 2**64 - 1
"""A position for sealing what is not a record, which is always under the latest key."""


class Key:
    """Signs heads, and seals each record so that a writer can trust it without a proof."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self._macs = [
            (era["from"], blake2b(key=bytes.fromhex(era["seal"]), digest_size=16))
            for era in reversed(data["eras"])
        ]
        self.start, self._mac = self._macs[0]
        self.agent: str | None = data.get("agent")
        self.signer = _signer(data, (public := Verifier.parse(data["eras"][-1]["key"])).name)
        if str(self.signer.verifier) != str(public):
            raise ValueError("its halves do not match")

    @classmethod
    def make(cls, after: "Key | None" = None, start: int = 0, outside: Any = None) -> "Key":
        """Under a new name, unless it comes `after` one. `outside` has `agent` and `public`."""
        name = after.signer.verifier.name if after else f"libos/{os.urandom(8).hex()}"
        data = outside or {"seed": os.urandom(32).hex()}
        era = {"from": start, "key": str(_signer(data, name).verifier)}
        eras = [*(after.data["eras"] if after else ()), era | {"seal": os.urandom(32).hex()}]
        return cls(data | {"eras": eras})

    @classmethod
    def load(cls, store: Store) -> "Key":
        advice = "Copy it from another machine of this store. If it is lost: " * store.remote
        return _announced(store) or _read(store.home / KEY_FILE, advice)

    def has(self, public: str) -> bool:
        return any(era["key"] == public for era in self.data["eras"])

    def save(self, path: Path) -> None:
        try:
            write_durably(path, orjson.dumps(self.data, option=orjson.OPT_INDENT_2) + b"\n")
        except OSError as error:
            raise StoreError(f"The key {path} can't be written: {error.strerror}.") from error

    def seal(self, position: int, previous: bytes, leaf: bytes) -> bytes:
        """A seal covers the record, its place, and the seal before it."""
        if position >= self.start:
            mac = self._mac.copy()
        else:
            mac = next(mac for start, mac in self._macs if position >= start).copy()
        mac.update(position.to_bytes(8) + previous + leaf)
        return mac.digest()


def _signer(data: dict[str, Any], name: str) -> Signer:
    if "agent" in data:
        from libos.audit.ssh_agent import AgentSigner

        return AgentSigner(data["agent"], bytes.fromhex(data["public"]), name)
    return Signer(bytes.fromhex(data["seed"]), name)


def _read(path: Path, advice: str = "") -> Key:
    try:
        return Key(orjson.loads(path.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StoreError(
            f"The store's key {path} can't be read: {error}. {advice}Check the log without it "
            "(`agentctl audit verify --key FILE`), or go on under a new one "
            "(`agentctl audit restore --in-place`)."
        ) from error


def _announced(store: Store) -> Key | None:
    """The next key, if the log has the record that names it."""
    try:
        key = _read(store.home / NEXT_FILE)
    except StoreError:
        return None
    named = (leaf.get("key") for _, leaf in key_records(store))
    return key if str(key.signer.verifier) in named else None


def despite_rotation(store: Store, read: Callable[[], T]) -> T:
    """`read` has a transaction of its own, whose view of the log may be older than the key file."""

    def key() -> bytes | None:
        with suppress(OSError):
            return (store.home / KEY_FILE).read_bytes()
        return None

    while True:
        before = key()
        try:
            return read()
        except Tampered:
            if key() == before:
                raise


def settle(store: Store) -> None:
    """Finish a rotation, which destroys the old private key, or drop it. Needs the write lock."""
    try:
        if _announced(store):
            store.sync()
            (store.home / NEXT_FILE).replace(store.home / KEY_FILE)
            sync_path(store.home)
        else:
            (store.home / NEXT_FILE).unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(f"The key in {store.home} can't be replaced: {error.strerror}.") from error


def write_durably(path: Path, data: bytes, mode: int = 0o600) -> None:
    """All or nothing. Whoever calls this is the path's only writer."""
    draft = path.with_name(f"{path.name}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_path(path.parent)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
