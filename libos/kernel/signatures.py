"""Signed policies. FILE.sig is a C2SP `signed-note` over the digests of a policy's files."""

from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from libos.audit.notes import Signer, Verifier
from libos.documents import read_text
from libos.errors import BadInput
from libos.policy.includes import PACK
from libos.policy.policy import Policy


def signature_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.sig")


def _statement(policy: Policy) -> str:
    """Line ends don't count, as git may change them."""
    lines = ["libos policy v1"]
    for at, source in enumerate(policy.sources):
        if not source.key.startswith(PACK):
            digest = sha256(source.text.replace("\r\n", "\n").encode()).hexdigest()
            lines.append(f"{digest} {source.key if at else '.'}")
    return "\n".join(lines) + "\n"


def sign(policy: Policy, signer: Signer) -> str:
    return signer.sign(_statement(policy))


def verifiers(keys: Sequence[str]) -> list[Verifier]:
    try:
        return [*map(Verifier.parse, keys)]
    except ValueError as error:
        raise BadInput(f"A key of the signers can't be used: {error}.") from None


def check(policy: Policy, keys: Sequence[str]) -> Verifier:
    """The key that has signed it as it is now."""
    known = verifiers(keys)
    if policy.path is None:
        raise BadInput("The system policy requires a signed policy file. Name one with --policy.")
    advice = f"Have it signed: `agentctl policy sign {policy.path} --key FILE`."
    if not (path := signature_of(policy.path)).exists():
        raise BadInput(f"{policy.path} must be signed, and there is no {path.name}. {advice}")
    note = read_text(path).replace("\r\n", "\n")
    for verifier in known:
        try:
            signed = verifier.open_note(note)
        except ValueError:
            continue
        if signed != _statement(policy):
            raise BadInput(
                f"{policy.path} or a file that it includes changed since signing. {advice}"
            )
        return verifier
    raise BadInput(f"{path} has no valid signature by any of the signers. {advice}")
