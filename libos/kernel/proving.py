"""`audit prove`."""

from libos.audit import proofs
from libos.audit.proofs import Proof, Prover, claimed, tidy
from libos.errors import BadInput
from libos.kernel.inspector import signed_head
from libos.kernel.journal import Journal
from libos.kernel.state import State


def call_of(state: State, step: int) -> int:
    """The position of the record with that step's latest verdict."""
    if not 0 < step <= len(state.steps):
        raise BadInput(f"Process {state.pid} has {len(state.steps)} steps, so no step {step}.")
    return state.steps[step - 1].call


def prove(journal: Journal, record: int | None, since: str | None, note: str) -> str:
    """That a record is in the tree of this head, or that the head extends the one `since`."""
    store, note = journal.store, tidy(note)
    prover = Prover(store, head := claimed(note))
    if head.size > journal.log.tree.size:
        raise store.tampered(f"it has {journal.log.tree.size} records, but that head has more")
    sparse = journal.log.partial
    if sparse and (record is None or head != claimed(signed_head(journal))):
        raise BadInput("A bundle proves only its own records, against its own head.")
    if record is None:
        old = claimed(since or "")
        return str(Proof(None, old.size, prover.consistency(old), note))
    sql = "SELECT CAST(leaf AS BLOB), node FROM records WHERE position = ?"
    for leaf, node in store.query(sql, (record,)) if 0 <= record < head.size else ():
        hashes = proofs.split(node) if sparse else prover.inclusion(record, leaf)
        return str(Proof(leaf, record, hashes, note))
    raise BadInput(f"There is no record {record} here, under a head of {head.size} records.")
