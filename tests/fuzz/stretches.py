"""A start, a piece that is repeated up to a limit, and an end: each parser stays quick.

The fuzzer fails an input that takes too long, which a short one never does.
"""

from contextlib import suppress

from libos import limits
from libos.audit.proofs import Proof
from libos.capabilities.commands import parts
from libos.capabilities.durations import parse_duration
from libos.capabilities.targets import canonical
from libos.documents import Document
from libos.errors import BadInput
from libos.policy.provenance import Goal
from tests.fuzz import commands, globs
from tests.fuzz.mutations import fields

CHARS = 64 * limits.KIB  # at which a quadratic parser takes seconds
SEEDS = [
    b'c\necho \n"aaaaaaaaaaaaaaaa$b" \n',
    b"p\n\n*a\nb",
    b"y\n\n#aaaaaaaaaaaaaa\n",
    b"t\n\n1h\n!",
]


def mutate(data, dice):
    return dice.choice([commands, globs]).mutate(data, dice)


def check(data):
    parser, start, piece, end = fields(data[:200], 4)

    def stretched(chars):
        return start + piece * ((chars - len(start + end)) // max(len(piece), 1)) + end

    with suppress(BadInput):
        match parser[:1]:
            case "c":
                assert parts(stretched(CHARS // 4 if len(piece) < 8 else CHARS), {})
            case "p":
                pattern = stretched(limits.PATTERN_CHARS)
                text = pattern.replace("*", "").replace("?", "a")[:-1]
                for kind in ("path", "name", "url"):
                    target = canonical(kind, f"https://{text}" if kind == "url" else text)
                    for shape in globs.shapes_of(kind, pattern) if target else ():
                        shape.pattern.matches(target)
                [*globs.shapes_of("command", pattern)]
            case "y":
                Document(stretched(CHARS), "file")
            case _:
                Goal(text := stretched(CHARS)).names(f"{piece} {end}")
                with suppress(BadInput):
                    Proof.parse(text)
                parse_duration(text)
