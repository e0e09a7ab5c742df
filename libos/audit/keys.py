"""The store's secret, and the two keys that come from it."""

import os
from hashlib import blake2b
from pathlib import Path

from libos.audit.notes import Signer
from libos.errors import StoreError

KEY_FILE = "key"


class Key:
    """Signs heads, and seals each record so that a writer can trust it without a proof."""

    def __init__(self, home: Path, create: bool = False) -> None:
        path = home / KEY_FILE
        try:
            if create and not path.exists():
                _create(path)
            secret = bytes.fromhex(path.read_text())
            self.signer = Signer(secret)
        except (OSError, ValueError) as error:
            raise StoreError(
                f"The store's key {path} can't be read: {error}. Restore it from a backup, or "
                "check the log without it: `agentctl audit verify --key FILE`."
            ) from error
        self._mac = blake2b(key=secret, person=b"libos record", digest_size=16)

    def seal(self, position: int, previous: bytes, leaf: bytes) -> bytes:
        """A seal covers the record, its place, and the seal before it."""
        mac = self._mac.copy()
        mac.update(position.to_bytes(8) + previous + leaf)
        return mac.digest()


def _create(path: Path) -> None:
    draft = path.with_suffix(".new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(os.urandom(32).hex() + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
