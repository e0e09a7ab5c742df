"""`agentctl audit`: the log's key and head, and checking the log against them."""

import os
from typing import Annotated

import libos
from libos.cli.arguments import AnyPid, Pid, read_file
from libos.cli.bar import bar
from libos.cli.commands import command, group
from libos.cli.output import emit, verbatim
from libos.cli.parameters import argument, flag, option
from libos.cli.rendering import fields, harmless

audit = group("audit", "Check the signed log.")


@command(audit)
def key() -> None:
    """Print the public key, as C2SP signed-note text."""
    with libos.Kernel() as kernel:
        verbatim(harmless(f"{kernel.key()}\n"))


@command(audit)
def head() -> None:
    """Print a signed head, as C2SP tlog-checkpoint text."""
    with libos.Kernel() as kernel:
        verbatim(harmless(kernel.head()))


@command(audit)
def verify(
    path: Annotated[
        str | None, argument("PATH", "A bundle, a proof or a copy of a store. Else this store.")
    ] = None,
    key: Annotated[str | None, option("FILE", "A saved `audit key`.")] = None,
    head: Annotated[str | None, option("FILE", "A saved `audit head`.")] = None,
    proof: Annotated[
        str | None, option("FILE", "An `audit prove` between it and a bundle's.")
    ] = None,
    witness_key: Annotated[
        str | None, option("FILE", "Of a witness that must have cosigned it.")
    ] = None,
) -> None:
    """Check every record, and say what that can't prove."""
    if witness_key is not None:
        from libos.audit.witness import check_cosigned

        check_cosigned(read_file(head), read_file(witness_key))
    if path is not None and _is_proof(path):
        return _verify_proof(read_file(path), read_file(key), read_file(head))
    with libos.Kernel(evidence=path) as kernel, bar("Verifying") as progress:
        verified = kernel.verify(read_file(key), read_file(head), read_file(proof), progress)
    what = "bundle" if verified.holds else "log"
    lines = [f"The {what} verifies: {verified.records} records under the key {verified.key}"]
    lines += [verified.holds] if verified.holds else []
    lines += [f"Note: {caveat}" for caveat in (*verified.left_out, *verified.caveats)]
    emit({"ok": True, **fields(verified)}, "\n".join(lines))


def _is_proof(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(64).lstrip(b"\xef\xbb\xbf \r\n").startswith((b"c2sp.org/", b"old "))


def _verify_proof(text: str, key: str | None, kept: str | None) -> None:
    from libos.audit.proofs import Proof, check
    from libos.kernel.verification import parse_key

    if key is None:
        raise libos.BadInput("A proof is checked with the key that signed its head: --key FILE.")
    proof = Proof.parse(text)
    size = check(proof, parse_key(key), kept).size
    if proof.leaf is None:
        said = f"The log of {size} records extends the given one of {proof.number}."
        return emit({"ok": True, "size": size, "since": proof.number}, said)
    leaf = proof.leaf.decode(errors="replace")
    said = f"Record {proof.number} is in the signed log of {size} records:\n{leaf}"
    emit({"ok": True, "size": size, "record": proof.number, "leaf": leaf}, said)


@command(audit)
def export(
    pid: Pid,
    output: Annotated[str, option("FILE", "The bundle to write.", "-o", "--output")],
    no_payloads: Annotated[bool, flag("Leave out all text and files but the policies.")] = False,
) -> None:
    """Write a run as one file, which verifies elsewhere."""
    with libos.Kernel() as kernel, bar("Exporting") as progress:
        done = kernel.export(pid, output, not no_payloads, progress)
    emit(done._asdict(), f"Wrote process {done.pid} to {output}: {done.records:,} records.")


@command(audit)
def prove(
    pid: AnyPid = None,
    step: Annotated[int | None, argument("STEP", "The step of PID.")] = None,
    record: Annotated[int | None, option("N", "A position in the log.")] = None,
    since: Annotated[str | None, option("FILE", "An earlier head, which the log extends.")] = None,
    head: Annotated[
        str | None, option("FILE", "The head to prove it for, if not a fresh one.")
    ] = None,
) -> None:
    """Print a proof of inclusion, or with --since one of consistency."""
    with libos.Kernel() as kernel:
        text = kernel.prove(pid, step, record=record, since=read_file(since), head=read_file(head))
    verbatim(harmless(text))
