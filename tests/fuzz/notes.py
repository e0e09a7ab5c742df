"""A signed note, a key or a proof: what verifies is true, and all else gets its own error."""

from contextlib import suppress

from libos.audit import merkle, proofs
from libos.audit.notes import Head, Signer, Verifier
from libos.errors import BadInput, Tampered
from tests.fuzz.mutations import of_text

SIGNER = Signer(bytes(32), "example.com/log")
STRANGER = Signer(bytes([1]) * 32, "example.com/log")
LEAVES = [b"leaf %d" % n for n in range(7)]


def root(start, end):
    tree = merkle.Frontier()
    for leaf in LEAVES[start:end]:
        tree.append(leaf)
    return tree.root()


HEADS = [Head(size, root(0, size)) for size in (3, 7)]
OLD, NEW = NOTES = [SIGNER.sign_head(*head) for head in HEADS]
TEXTS = [note.rpartition("\n\n")[0] + "\n" for note in NOTES]
SEEDS = [
    str(each).encode()
    for each in (
        OLD,
        NEW + STRANGER.sign(TEXTS[1]).rpartition("\n\n")[2],
        STRANGER.sign_head(8, bytes(32)) + NEW.rpartition("\n\n")[2],
        SIGNER.verifier,
        proofs.Proof(LEAVES[2], 2, merkle.prove_inclusion(2, 7, root), NEW),
        proofs.Proof(None, 3, merkle.prove_consistency(3, 7, root), NEW),
    )
]
mutate = of_text([*"\n\r +=/A07—\x85\u2028٣", "\n\n", "====", *"".join(NOTES).splitlines(True)])


def check(data):
    text, key = data.decode(errors="replace"), SIGNER.verifier
    with suppress(ValueError):
        assert key.open_note(text) in TEXTS
        assert key.open_head(text) in HEADS
    with suppress(ValueError):
        assert str(Verifier.parse(text)) == text.strip()
    with suppress(BadInput, Tampered):
        proof = proofs.Proof.parse(text)
        head = proofs.check(proof, key, OLD if proof.leaf is None else None)
        assert head in HEADS
        assert proofs.Proof.parse(str(proof)) == proof
        if proof.leaf is None:
            assert (proof.number, proof.hashes) == (3, merkle.prove_consistency(3, head.size, root))
        else:
            assert LEAVES[proof.number] == proof.leaf
            assert proof.hashes == merkle.prove_inclusion(proof.number, head.size, root)
