"""Heads that are kept elsewhere."""

import subprocess
import threading
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from http.client import HTTPConnection

import pytest

import libos
from libos.audit import merkle, witness
from libos.audit.notes import Signer, Verifier
from libos.audit.proofs import Proof
from libos.kernel import custody
from tests.cli.shell import AGENTCTL, until

pytestmark = pytest.mark.slow
LOG = Signer(bytes(32))


@contextmanager
def serving(folder, *keys):
    with witness.listening(folder, keys, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def request(old, leaves, signer=LOG):
    tree = merkle.Frontier()
    nodes = [tree.append(bytes([leaf])) for leaf in leaves]
    root = merkle.subtrees(lambda ends: ([nodes[at] for at in ends], leaves[ends[-1] :][:1]))
    proof = merkle.prove_consistency(old, tree.size, root) if 0 < old <= tree.size else []
    return str(Proof(None, old, proof, signer.sign_head(tree.size, tree.root())))


def post(server, body, **headers):
    link = HTTPConnection(*server.server_address)
    try:
        link.request("POST", "/add-checkpoint", body.encode(), headers)
        reply = link.getresponse()
        return reply.status, reply.read().decode(), reply.headers["Content-Type"]
    finally:
        link.close()


def test_the_statuses_of_the_protocol_across_a_restart(tmp_path):
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    with serving(tmp_path, LOG.verifier) as server:
        assert post(server, request(0, b"abc").replace("\n", f"\n{'A' * 43}=\n", 1))[0] == 422
        status, line, _ = post(server, body := request(0, b"abc"))
        with pytest.raises(libos.BadInput, match="Another witness"), serving(tmp_path):
            pass
    name, _, key = (tmp_path / "witness.pub").read_text().split("+", 2)
    key, signature = b64decode(key), b64decode(line.split()[2])
    assert (status, line.split()[:2], key[0]) == (200, ["—", name], 4)
    assert signature[:4] == sha256(f"{name}\n".encode() + key).digest()[:4]
    text = f"cosignature/v1\ntime {int.from_bytes(signature[4:12])}\n{body.split(chr(10) * 2)[1]}\n"
    Ed25519PublicKey.from_public_bytes(key[1:]).verify(signature[12:], text.encode())
    with serving(tmp_path, LOG.verifier) as server:
        assert post(server, request(0, b"ab")) == (409, "3\n", "text/x.tlog.size")
        for status, body in [
            (400, "hello"),
            (400, request(3, b"ab")),
            (404, request(3, b"abcd", Signer(b"x" * 32))),
            (403, request(3, b"abcd", Signer(b"x" * 32, LOG.verifier.name))),
            (409, request(3, b"abX")),
            (422, request(3, b"abXde")),
            (200, request(3, b"abc")),
            (200, request(3, b"abcde")),
        ]:
            assert post(server, body)[0] == status, body
        assert post(server, "", **{"Content-Length": "99999999"})[0] == 413
        next(tmp_path.glob("*.head")).write_text("")
        assert post(server, request(0, b"X"))[0] == 500


def test_of_many_forks_at_once_one_is_cosigned(tmp_path):
    with serving(tmp_path, LOG.verifier) as server, ThreadPoolExecutor(16) as pool:
        post(server, request(0, b"abc"))
        forks = [request(3, b"abc" + bytes([n]) * n) for n in range(1, 17)]
        statuses = pool.map(lambda body: post(server, body)[0], forks)
        assert sorted(statuses) == [200] + [409] * 15


def grow(kernel, names):
    for name in names:
        with kernel.attach(name):
            pass


def test_publishing_goes_on_after_a_rotation(tmp_path):
    from libos.kernel.publishing import Publisher

    file = tmp_path / "head"
    with libos.Kernel() as kernel:
        grow(kernel, "x")
        with serving(tmp_path, Verifier.parse(first := kernel.key())) as server:
            publisher = Publisher(file, server.url, server.witness.key)
            publisher.publish(kernel)
            stranger = witness.Cosignatory("other", bytes(32))
            with pytest.raises(libos.LibosError, match="not signed by other"):
                Publisher(file, server.url, stranger).publish(kernel)
            key = custody.rotate(kernel._journal())
            with pytest.raises(libos.LibosError, match="present key"):
                publisher.publish(kernel)
        with serving(tmp_path, Verifier.parse(key)) as server:
            note = Publisher(file, server.url, server.witness.key).publish(kernel)
        assert kernel.verify(first, note).key == key and file.read_text() == note
        witness.check_cosigned(note, str(server.witness.key))
        with pytest.raises(libos.Tampered, match="does not vouch"):
            witness.check_cosigned(kernel.head(), str(server.witness.key))
        file.write_text("my notes")
        with pytest.raises(libos.BadInput, match="not a head"):
            Publisher(file).publish(kernel)


@pytest.mark.sqlite
def test_a_folder_that_was_put_back_is_refused_by_the_file_and_the_witness(home, tmp_path):
    import shutil

    from libos.kernel.publishing import Publisher

    with libos.Kernel() as kernel:
        grow(kernel, "x")
        key = Verifier.parse(kernel.key())
    shutil.copytree(home, tmp_path / "old")
    with serving(tmp_path, key) as server:
        publishers = Publisher(tmp_path / "head"), Publisher(None, server.url, server.witness.key)
        with libos.Kernel() as kernel:
            grow(kernel, "y")
            for publisher in publishers:
                publisher.publish(kernel)
        with libos.Kernel(home=tmp_path / "old") as kernel:
            for more in ("", "z", "w"):  # shorter, as long, and longer
                grow(kernel, more)
                for publisher in publishers:
                    with pytest.raises(libos.Tampered, match="rolled back"):
                        publisher.publish(kernel)


def test_serve_keeps_publishing(tmp_path):
    file = tmp_path / "head"
    options = ["--port", "0", "--publish", file, "--publish-every", "50ms"]
    with subprocess.Popen([AGENTCTL, "serve", *options]) as server, libos.Kernel() as kernel:
        try:
            until(file.exists)
            grow(kernel, "x")
            until(lambda: file.read_text() == kernel.head())
        finally:
            server.terminate()
