"""A signer outside the store: an Ed25519 key in an ssh-agent, which signs bytes as they are."""

import os
import socket
from base64 import b64decode
from contextlib import suppress
from pathlib import Path

from nacl.exceptions import CryptoError
from nacl.signing import VerifyKey

from libos import limits
from libos.audit.notes import Signer, Verifier
from libos.documents import read_text
from libos.errors import BadInput, StoreError

_SIGN_REQUEST, _SIGN_RESPONSE = b"\x0d", b"\x0e"


def _string(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


_TYPE = _string(b"ssh-ed25519")


def outside(agent: str, public_file: Path) -> dict[str, str]:
    """For `Key.make`, from the agent's socket and a key's `.pub` file."""
    with suppress(ValueError, IndexError):
        blob = b64decode(read_text(public_file).split()[1], validate=True)
        if blob == _TYPE + _string(blob[-32:]):
            return {"agent": os.path.abspath(agent), "public": blob[-32:].hex()}
    raise BadInput(f"Can't read {public_file} as the .pub file of `ssh-keygen -t ed25519`.")


class AgentSigner(Signer):
    def __init__(self, path: str, public: bytes, name: str) -> None:
        self._path, self._public, self.verifier = path, public, Verifier(name, public)

    def signature(self, message: bytes) -> bytes:
        """Checked, as a head with a wrong signature would close the store."""
        request = _SIGN_REQUEST + _string(_TYPE + _string(self._public)) + _string(message)
        try:
            with socket.socket(socket.AF_UNIX) as link, link.makefile("rb") as replies:
                link.settimeout(limits.SIGNER_SECONDS)
                link.connect(self._path)
                link.sendall(_string(request + bytes(4)))
                reply = replies.read(min(int.from_bytes(replies.read(4)), 256))
            if reply == _SIGN_RESPONSE + _string(_TYPE + _string(reply[-64:])):
                VerifyKey(self._public).verify(message, reply[-64:])
                return reply[-64:]
            fault = "refused to sign: it is locked, or does not have the key"
        except OSError as error:
            fault = f"can't be reached ({error.strerror or error})"
        except CryptoError:
            fault = "gave a wrong signature"
        raise StoreError(
            f"The ssh-agent at {self._path} {fault}. Nothing runs until it signs as "
            f"{self.verifier.name}: start it there, and `ssh-add` the key."
        )
