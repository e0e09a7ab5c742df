"""Putting a durable head where the store's owner can't take it back."""

import fcntl
import os
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2

from libos import limits
from libos.audit import succession
from libos.audit.keys import write_durably
from libos.audit.notes import Head, Verifier
from libos.audit.proofs import Proof, Prover, tidy
from libos.audit.store import Store
from libos.documents import read_text
from libos.errors import BadInput, LibosError, NetError, Tampered
from libos.kernel.inspector import Inspector

_FORKED = "has a head that this log does not extend: the store was rolled back or rewritten."
_PLAIN = {"Accept-Encoding": "identity"}
_REFUSALS = {
    403: "does not trust this log's present key. Give its operator `agentctl audit key`.",
    404: "does not know this log. Check the URL, and give its operator `agentctl audit key`.",
}


@dataclass(frozen=True)
class Publisher:
    file: Path | None = None
    url: str | None = None
    witness: Verifier | None = None

    def __post_init__(self) -> None:
        if bool(self.url) != bool(self.witness):
            raise BadInput("Give both --witness URL and --witness-key FILE.")
        if self.url and not re.fullmatch(r"(?i:https?)://[^\s/@?#]+(/[^\s?#]*)?", self.url):
            raise BadInput("--witness takes a URL like https://HOST/PATH, with no password.")

    def publish(self, kernel: Inspector) -> str:
        """The head, with the witness's signature if there is one."""
        with ExitStack() as held:
            if self.file:  # so that of two publishers the later head stays
                if not self.file.parent.is_dir():
                    raise BadInput(f"{self.file.parent} is not a folder. Make it first.")
                held.callback(os.close, folder := os.open(self.file.parent, os.O_RDONLY))
                fcntl.flock(folder, fcntl.LOCK_EX)
            note, store = kernel.head(), kernel._journal().store
            store.check_own()
            head = (key := Verifier.parse(kernel.key())).open_head(note)
            if self.file and self.file.exists():
                _check_file(self.file, store, key, head)
            if self.witness:
                note = self._cosign(self.witness, store, note, head)
            if self.file:
                write_durably(self.file, note.encode(), 0o644)
        return note

    def _cosign(self, witness: Verifier, store: Store, note: str, head: Head) -> str:
        old, prover = 0, Prover(store, head)
        for _ in range(limits.WITNESS_TRIES):
            proof = prover.consistency(prover.earlier(old)) if old else []
            status, text = self._post(str(Proof(None, old, proof, note)))
            if status == 200:
                for line in text.splitlines(keepends=True):
                    with suppress(ValueError):
                        witness.open_note(note + line)
                        return note + line
                raise LibosError(f"The answer of {self.url} is not signed by {witness.name}.")
            latest = int(text) if status == 409 and re.fullmatch("[0-9]{1,19}\n", text) else None
            if latest is not None and latest > head.size:
                if store.query(
                    "SELECT 1 FROM records WHERE position = ?", [min(latest - 1, 2**62)]
                ):
                    break
                raise Tampered(f"The witness at {self.url} {_FORKED}")
            if status == 422 or latest == old:
                raise Tampered(f"The witness at {self.url} {_FORKED}")
            if latest is None:
                why = _REFUSALS.get(status, f"answered {status}. Try again later.")
                raise LibosError(f"The witness at {self.url} {why}")
            old = latest
        raise NetError(f"Someone else was publishing to {self.url} meanwhile. Try again.")

    def _post(self, body: str) -> tuple[int, str]:
        url, text = f"{str(self.url).rstrip('/')}/add-checkpoint", b""
        try:
            with httpx2.stream(
                "POST", url, content=body, headers=_PLAIN, timeout=limits.WITNESS_SECONDS
            ) as reply:
                for chunk in reply.iter_raw():
                    if len(text := text + chunk) > limits.WITNESS_BYTES:
                        break
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise NetError(f"The witness at {self.url} can't be reached: {error}.") from None
        return reply.status_code, text.decode(errors="replace")


def _check_file(file: Path, store: Store, key: Verifier, head: Head) -> None:
    """An earlier head that this log does not extend is evidence, and is not replaced."""
    note = tidy(read_text(file))
    try:
        old = succession.open_kept(note, key, succession.key_records(store))
    except ValueError:
        raise BadInput(f"{file} is not a head of this log. Name another file.") from None
    if not 0 < old.size <= head.size or Prover(store, head).earlier(old.size) != old:
        raise Tampered(f"{file} {_FORKED} Keep it, and name another file.")
