import json
from base64 import b64decode
from hashlib import sha256
from pathlib import Path

import pytest

from libos.audit import merkle
from libos.audit.notes import Signer, Verifier

VECTORS = Path(__file__).parents[3] / "shared" / "vectors"
needs_vectors = pytest.mark.skipif(not VECTORS.exists(), reason="the public vectors are not here")
LEAVES = [f"leaf {n}".encode() for n in range(70)]


def plain_root(leaves):
    """RFC 9162, section 2.1.1, as written."""
    if len(leaves) < 2:
        return sha256(b"\0" + leaves[0] if leaves else b"").digest()
    split = max(1 << n for n in range(10) if 1 << n < len(leaves))
    return sha256(b"\1" + plain_root(leaves[:split]) + plain_root(leaves[split:])).digest()


def flipped(proof):
    for at, node in enumerate(proof):
        yield [*proof[:at], bytes([node[0] ^ 1]) + node[1:], *proof[at + 1 :]]
    yield [*proof, bytes(32)]
    if proof:
        yield proof[:-1]


def test_every_small_tree_and_every_proof_in_it():
    tree, nodes = merkle.Frontier(), []
    subtree = merkle.subtrees(lambda ends: ([nodes[at] for at in ends], LEAVES[ends[-1]]))
    roots = [plain_root(LEAVES[:size]) for size in range(len(LEAVES) + 1)]
    assert tree.root() == roots[0]
    for size, leaf in enumerate(LEAVES, 1):
        nodes.append(tree.append(leaf))
        root = roots[size]
        assert tree.root() == root == subtree(0, size)
        assert merkle.Frontier(size, (nodes[end] for end in merkle.peaks(size))).root() == root
        for at in range(size):
            hashed, proof = merkle.leaf_hash(LEAVES[at]), merkle.prove_inclusion(at, size, subtree)
            assert merkle.included(hashed, at, size, proof, root)
            assert not any(merkle.included(hashed, at, size, bad, root) for bad in flipped(proof))
            old = at + 1
            proof = merkle.prove_consistency(old, size, subtree)
            assert merkle.consistent(old, size, proof, roots[old], root)
            for bad in flipped(proof):
                assert not merkle.consistent(old, size, bad, roots[old], root)


@needs_vectors
def test_public_proof_vectors():
    wrong, count = [], 0
    for path in (VECTORS / "merkle").rglob("*.json"):
        case = json.loads(path.read_text())
        proof = [b64decode(node) for node in case["proof"] or ()]
        if "leafIdx" in case:
            leaf, root = b64decode(case["leafHash"]), b64decode(case["root"])
            passes = merkle.included(leaf, case["leafIdx"], case["treeSize"], proof, root)
        else:
            roots = b64decode(case["root1"]), b64decode(case["root2"])
            passes = merkle.consistent(case["size1"], case["size2"], proof, *roots)
        count += 1
        if passes == case["wantErr"]:
            wrong.append(path.name)
    assert (count, wrong) == (196, [])


@needs_vectors
@pytest.mark.parametrize("name", ["c2sp-example", "go-example", "go-example-two-signatures"])
def test_public_note_vectors(name):
    key = (VECTORS / "note" / f"{name.removesuffix('-two-signatures')}.vkey").read_text()
    note = (VECTORS / "note" / f"{name}.note").read_text()
    verifier = Verifier.parse(key)
    assert str(verifier) == key.strip()
    assert verifier.open_note(note) == note.split("\n\n")[0] + "\n"
    with pytest.raises(ValueError, match="signature is wrong"):
        verifier.open_note("X" + note)


def test_a_head_opens_only_whole_and_under_its_own_key():
    signer = Signer(bytes(32))
    note = signer.sign_head(7, bytes(range(32)))
    assert Verifier.parse(str(signer.verifier)).open_head(note) == (7, bytes(range(32)))
    for bad in (note.replace("\n7\n", "\n8\n"), note[:-1], note.split("\n\n")[0], ""):
        with pytest.raises(ValueError):
            signer.verifier.open_head(bad)
    with pytest.raises(ValueError, match="not signed by"):
        Signer(bytes([1] * 32)).verifier.open_head(note)
