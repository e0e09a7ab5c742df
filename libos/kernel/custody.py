"""Changing the key that a store signs with."""

from typing import Any

from libos.audit.keys import settle
from libos.errors import BadInput
from libos.kernel.journal import Journal


def rotate(journal: Journal, outside: Any = None, inside: bool = False) -> str:
    """Returns the new public key. A key that is `outside` the store comes `inside` only if told."""

    def job(_: None) -> str:
        if journal.log.key.agent and not (outside or inside):
            raise BadInput(
                "The store's key is in an ssh-agent. Name the next one with --ssh-key, or give "
                "--in-store to keep it in the store's folder."
            )
        journal.make_durable()
        journal.log.rotate(journal.now, outside)
        return str(journal.log.key.signer.verifier)

    try:
        return journal.write(job)
    finally:
        journal.write(lambda _: settle(journal.store))
