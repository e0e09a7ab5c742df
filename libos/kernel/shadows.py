"""The verdicts that rules in shadow mode have left on record, across runs."""

from dataclasses import dataclass

from libos.audit.records import Leaf
from libos.kernel.inspector import Inspector
from libos.kernel.review import PAGE
from libos.kernel.tallies import first_after


@dataclass(frozen=True)
class Shadowed:
    rule: str | None
    """None for the default."""
    was: str
    now: str
    steps: list[tuple[str, int]]
    """Each a pid and a number, latest first."""


def shadowed(kernel: Inspector, since: int) -> list[Shadowed]:
    """The commonest first. A step counts once, however often it was judged."""
    journal = kernel._existing()
    start, stop = journal.read(lambda _: (first_after(journal, since - 1), journal.log.tree.size))

    def page(first: int) -> list[Leaf]:
        records = journal.log.stream(first, min(first + PAGE, stop))
        return [leaf for _, leaf, _ in records if "shadow" in leaf]

    steps: dict[tuple[str | None, str, str], dict[tuple[str, int], None]] = {}
    for first in range(start, stop, PAGE):
        for leaf in journal.read(page, first):
            for rule in leaf["shadow"]["rules"] or [None]:
                kind = rule, leaf["verdict"], leaf["shadow"]["verdict"]
                steps.setdefault(kind, {})[leaf["pid"], leaf["step"]] = None
    found = (Shadowed(*kind, [*reversed(each)]) for kind, each in steps.items())
    return sorted(found, key=lambda it: -len(it.steps))
