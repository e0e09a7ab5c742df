"""Heads, as C2SP `tlog-checkpoint` texts inside a `signed-note`, signed with Ed25519."""

import re
from base64 import b64decode, b64encode
from hashlib import sha256
from typing import NamedTuple

from nacl.bindings import crypto_sign, crypto_sign_seed_keypair
from nacl.exceptions import CryptoError
from nacl.signing import VerifyKey


class Head(NamedTuple):
    size: int
    root: bytes


class Verifier:
    """A named public key. There is no way to read a note but to check it."""

    KIND, WHAT = b"\x01", "an Ed25519 key"

    def __init__(self, name: str, public: bytes) -> None:
        self.name = name
        self.id = sha256(name.encode() + b"\n" + self.KIND + public).digest()[:4]
        self.public = public

    @classmethod
    def parse(cls, text: str) -> "Verifier":
        parts = re.fullmatch(r"([^\s+]+)\+([0-9a-f]{8})\+([A-Za-z0-9+/]{44})", text.strip())
        if not parts or (key := b64decode(parts[3]))[:1] != cls.KIND:
            raise ValueError(f"it is not {cls.WHAT} in the form NAME+ID+KEY")
        verifier = cls(parts[1], key[1:])
        if verifier.id.hex() != parts[2]:
            raise ValueError("its id does not match its name and key")
        return verifier

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{b64encode(self.KIND + self.public).decode()}"

    def message(self, text: str, signature: bytes) -> tuple[bytes, bytes]:
        """What is signed, and the Ed25519 part of the signature."""
        return text.encode(), signature

    def open_note(self, note: str) -> str:
        """The text of a note that this key signed. Other signers are ignored."""
        text, gap, signatures = note.rpartition("\n\n")
        lines = r"(— [^\s+]+ [A-Za-z0-9+/=]+\n){1,100}"
        if not gap or not re.fullmatch(lines, signatures) or re.search(r"[\0-\t\v-\x1f]", text):
            raise ValueError("it is not a signed note")
        text += "\n"
        signed = False
        for line in signatures.splitlines():
            _, name, encoded = line.split(" ")
            signature = b64decode(encoded, validate=True)
            if name == self.name and signature[:4] == self.id:
                try:
                    VerifyKey(self.public).verify(*self.message(text, signature[4:]))
                except CryptoError:
                    raise ValueError("its signature is wrong") from None
                signed = True
        if not signed:
            raise ValueError(f"it is not signed by {self.name}")
        return text

    def open_head(self, note: str) -> Head:
        parts = re.match(
            r"(.+)\n(0|[1-9][0-9]{0,18})\n([A-Za-z0-9+/]{43}=)\n", self.open_note(note)
        )
        if not parts or parts[1] != self.name:
            raise ValueError(f"it is not a head of {self.name}")
        return Head(int(parts[2]), b64decode(parts[3]))


class Signer:
    """A private key, by default named after its public half."""

    def __init__(self, seed: bytes, name: str = "") -> None:
        public, self._key = crypto_sign_seed_keypair(seed)
        self.verifier = Verifier(name or f"libos/{sha256(public).hexdigest()[:16]}", public)

    def sign_head(self, size: int, root: bytes) -> str:
        return self.sign(f"{self.verifier.name}\n{size}\n{b64encode(root).decode()}\n")

    def sign(self, text: str) -> str:
        name = self.verifier.name
        signature = self.verifier.id + self.signature(text.encode())
        return f"{text}\n— {name} {b64encode(signature).decode()}\n"

    def signature(self, message: bytes) -> bytes:
        return crypto_sign(message, self._key)[:64]
