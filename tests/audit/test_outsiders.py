"""Other people's code accepts our heads, proofs and bundles, and so do the pages' own commands."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import libos
from libos.audit import proofs
from libos.audit.notes import Verifier
from tests.audit.incident import pay
from tests.audit.outsiders import verifier
from tests.needs import needs_file, needs_program
from tests.test_docs import blocks, shell

pytestmark = pytest.mark.slow
GOPATH = "/usr/share/gocode"


@needs_program("go")
@needs_file(f"{GOPATH}/src/golang.org/x/mod/go.mod")
def test_gos_note_and_tlog_accept_every_head_and_proof_and_refuse_altered_ones(tmp_path):
    source, program = Path(__file__).parent / "outsiders/check.go", tmp_path / "check"
    offline = {"GO111MODULE": "off", "GOPATH": GOPATH, "GOPROXY": "off", "CGO_ENABLED": "0"}
    subprocess.run(["go", "build", "-o", program, source], env=os.environ | offline, check=True)

    def go(*texts):
        for at, text in enumerate((kernel.key(), *texts)):
            (tmp_path / str(at)).write_text(text)
        names = map(str, range(1 + len(texts)))
        return subprocess.run([program, *names], cwd=tmp_path, capture_output=True).stdout.decode()

    with libos.Kernel() as kernel, kernel.attach("payer", [pay]) as proc:
        heads = [kernel.head()]
        for at in range(15):
            kernel.checkpoint(proc.pid, f"point{at}")
            heads.append(kernel.head())
        for at, head in enumerate(heads):
            size = int(head.split()[1])
            assert go(head) == f"head {size}\n"
            for record in range(size):
                assert go(kernel.prove(record=record, head=head)) == f"record {record}\n"
            for old in heads[: at + 1]:
                assert go(kernel.prove(since=old, head=head), old) == f"extends {old.split()[1]}\n"
        exported = kernel.export(proc.pid, tmp_path / "run")
        bundle = (tmp_path / "run").read_text()
        assert go(bundle) == f"bundle {exported.records}\n"
        assert "refused" in go(bundle.replace("checkpoint", "checkpoinT"))
        assert "refused" in go(heads[0].replace("\n3\n", "\n4\n"))
        assert "refused" in go(kernel.prove(record=4).replace("index 4", "index 5"))
        assert "refused" in go(kernel.prove(since=heads[2]), heads[3])


def test_a_verifier_written_from_the_page_accepts_each_kind_of_bundle(case, tmp_path):
    assert "import libos" not in (text := Path(verifier.__file__).read_text())
    assert "from libos" not in text
    for pid in (case.boss, case.clerk, case.fork, "(erased)"):
        for payloads in (True, False):
            exported = case.kernel.export(pid, tmp_path / "run", payloads)
            leaves = verifier.verify((tmp_path / "run").read_bytes(), case.key)
            assert len(leaves) == exported.records


def test_it_and_libos_miss_no_line_and_no_payload_that_is_taken_out(built, tmp_path):
    lines = built.bundle.read_bytes().splitlines(keepends=True)
    for at, line in enumerate(lines[1:-1], 1):
        bare = {name: it for name, it in json.loads(line).items() if name != "payload"}
        stripped = [json.dumps(bare).encode() + b"\n"] if bare != json.loads(line) else None
        for other in filter(lambda it: it is not None, ([], stripped)):
            (tmp_path / "run").write_bytes(
                data := b"".join([*lines[:at], *other, *lines[at + 1 :]])
            )
            with pytest.raises((verifier.Refused, KeyError)):
                verifier.verify(data, built.key)
            with pytest.raises(libos.Tampered, match=r"(record|line) \d+"):
                libos.Kernel(evidence=tmp_path / "run").ps()


def test_proofs_are_checked_and_bad_requests_are_explained(case):
    kernel, key = case.kernel, Verifier.parse(case.kernel.key())
    inclusion = proofs.Proof.parse(kernel.prove(case.clerk, 5).replace("\n", "\r\n"))
    consistency = proofs.Proof.parse(kernel.prove(since=case.early))
    assert json.loads(inclusion.leaf)["rules"] == ["closed"]
    assert proofs.check(inclusion, key, case.head) == proofs.check(consistency, key, case.early)
    for proof, kept in (
        (inclusion._replace(leaf=inclusion.leaf.replace(b"deny", b"permit")), None),
        (inclusion._replace(hashes=inclusion.hashes[1:]), None),
        (inclusion._replace(note=case.early), None),
        (inclusion, case.early),
        (consistency._replace(hashes=consistency.hashes[::-1]), case.early),
        (consistency, case.head),
    ):
        with pytest.raises(libos.Tampered):
            proofs.check(proof, key, kept)
    for ask, why in (
        (lambda: proofs.check(consistency, key, None), "--head"),
        (lambda: proofs.Proof.parse(f"{proofs.INCLUSION}extra Z=Ay\nindex 2\n\nn"), "not a proof"),
        (lambda: proofs.Proof.parse("old 3\nx\n\nnote"), "not a proof"),
        (lambda: kernel.prove(case.clerk), "Give one of"),
        (lambda: kernel.prove(case.clerk, 99), "no step 99"),
        (lambda: kernel.prove(record=10**30), "no record"),
        (lambda: kernel.prove(since="yesterday"), "not a head"),
        (lambda: libos.Kernel(evidence=case.bundle).prove(since=case.early), "only its own"),
        (lambda: kernel.export(case.boss, case.home / "log.db"), "inside the store"),
        (lambda: kernel.export(case.boss, case.home.parent / "no/such"), "folder that exists"),
    ):
        with pytest.raises(libos.BadInput, match=why):
            ask()
    with pytest.raises(libos.Tampered, match="can't extend"):
        kernel.prove(since=case.head, head=case.early)


@pytest.mark.sqlite
def test_the_page_on_evidence_runs_as_written(tmp_path, monkeypatch):
    printed = shell("".join(blocks("docs/evidence.md", "sh")), tmp_path)
    assert printed.count("The bundle verifies") == 2
    for said in ("replays as recorded", "is in the signed log", "extends the given", "huge-refund"):
        assert said in printed
    monkeypatch.chdir(tmp_path)
    exec(*blocks("docs/evidence.md", "python"), {})
