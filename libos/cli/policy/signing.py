"""Keys for policies, and their signatures."""

from pathlib import Path
from typing import Annotated

import libos
from libos.cli.commands import FAILED, FINE, command
from libos.cli.output import emit, tell
from libos.cli.parameters import argument, option
from libos.cli.policy.group import File, policy


@command(policy)
def keygen(file: Annotated[Path, argument("KEY_FILE")]) -> None:
    """Write a new private key, and print its public half."""
    import os

    from libos.audit.notes import Signer

    seed = os.urandom(32)
    try:
        with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as written:
            written.write(f"{seed.hex()}\n")
    except OSError as error:
        raise libos.BadInput(f"Can't create {file}: {error.strerror}. Name a new file.") from None
    emit({"key": (public := str(Signer(seed).verifier))}, public)
    tell(f"Keep {file} where no agent or repository can reach it.")


@command(policy)
def sign(file: File, key: Annotated[Path, option("FILE", "As `keygen` wrote it.")]) -> None:
    """Sign a policy with all that it includes, in FILE.sig."""
    import re

    from libos.audit.notes import Signer
    from libos.documents import read_text
    from libos.kernel import signatures

    if not re.fullmatch("[0-9a-fA-F]{64}", seed := read_text(key).strip()):
        raise libos.BadInput(f"{key} is not a private key. `agentctl policy keygen` makes one.")
    signer, path = Signer(bytes.fromhex(seed)), signatures.signature_of(Path(file))
    path.write_text(signatures.sign(libos.Policy.load(file), signer), encoding="utf-8")
    emit({"signature": str(path), "key": str(signer.verifier)}, f"Wrote {path}.")


@command(policy)
def verify(file: File, key: Annotated[Path, option("FILE", "Public keys, a line each.")]) -> int:
    """Check that one of some keys has signed a policy as it is."""
    from libos.documents import read_text
    from libos.kernel import signatures

    loaded, keys = libos.Policy.load(file), read_text(key).split()
    signatures.verifiers(keys)
    try:
        signer = signatures.check(loaded, keys)
    except libos.BadInput as error:
        emit({"ok": False, "error": str(error)}, str(error))
        return FAILED
    emit({"ok": True, "key": str(signer)}, f"{file} is signed by {signer.name}.")
    return FINE
