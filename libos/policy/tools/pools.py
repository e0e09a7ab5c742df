"""The targets, values and lengths of time that some rules mention, to draw guesses from."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from random import Random
from typing import Any

from libos import limits
from libos.capabilities.action import OPS
from libos.capabilities.arguments import MISSING, texts
from libos.capabilities.containment import shape_of
from libos.capabilities.durations import parse_duration
from libos.capabilities.targets import canonical
from libos.policy.terms import TARGET
from libos.policy.tools import specimens
from libos.policy.tools.covering import Piece
from libos.policy.tools.moments import USUAL
from libos.policy.tools.parts import Part, conditions, entries, same_of, tests_of
from libos.policy.tools.specimens import put


def targets_of(piece: Piece, near: Sequence[Piece]) -> list[str]:
    kind = OPS[piece.op]
    shapes = [shape for it in near for shape in (it.shape, *it.exceptions)]
    found = [target for shape in shapes for target in specimens.targets(kind, shape)]
    fillers = [next(specimens.targets(kind, shape)) for shape in shapes]
    found += [next(specimens.targets(kind, piece.shape, it)) for it in fillers if kind != "url"]
    found += [
        it
        for filler in fillers
        for it in specimens.targets("path", piece.shape, filler)
        if kind == "path"
    ]
    found += [it.swapcase() for it in found[:8]]

    def selects(target: str) -> bool:
        clean = canonical(kind, target)
        return bool(clean) and (
            kind == "command" or piece.part.selector.selects(piece.op, clean or "", False)
        )

    own = [*specimens.targets(kind, piece.shape)]
    if kind == "command" and piece.shape.text.strip("*"):
        found = own + [it for it in found if own[0].split()[0] in it]
    return [*filter(selects, dict.fromkeys(found))]


class Pools:
    """The values that some parts mention, by the field that they are for."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._values: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self.images, self.waits, self.repeats = [""], [0, 0], [1, 2]
        self.traced: list[str] = []
        for part in parts:
            for _, spec, wide in conditions(part.spec, part.wide):
                self._read(spec, wide)

    def _read(self, spec: Any, wide: bool) -> None:
        args = self._values["args"]
        for key in ("args", "context"):
            for test in tests_of(spec.get(key), wide):
                self._values[key][test.field] += islice(specimens.values(test), 200)
        for key, field in re.findall(
            r"\b(args|context)\.(\w+(?:\.\w+\b(?!\())*)", spec.get("when", "")
        ):
            self._values[key][field] += specimens.literals(spec["when"])
        for text in texts(spec["image"]) if "image" in spec else ():
            self.images.append(next(specimens.targets("name", shape_of("glob", text, False))))
        self.traced += spec.get("from", ())
        for field in (*spec.get("from", ()), *dict(same_of(spec.get("after", {})))):
            args[field] += [] if field == TARGET else ["x"]
        over = spec.get("over", {})
        for _, timed in entries((), [over, spec.get("after", {})]):
            self.waits += [parse_duration(timed[key]) for key in ("per", "within") if key in timed]
        if "risk" in spec:
            self.waits.append(3_600_000)
            self.repeats += [
                limits.DIFF_REPEATS // 10,
                min(limits.DIFF_REPEATS, math.ceil(spec["risk"])),
            ]
        if "sum" in over:
            args[over["sum"].removeprefix("args.")] += specimens.around(over["max"])[:3]
            self.repeats.append(limits.DIFF_REPEATS // 10)
        elif "bytes" in over:
            args[over["bytes"].removeprefix("args.")].append(
                "x" * min(int(over["max"]), limits.DIFF_REPEATS)
            )
            self.repeats.append(limits.DIFF_REPEATS // 10)
        elif over:
            self.repeats += [
                min(limits.DIFF_REPEATS, int(over["max"]) + more) or 1 for more in (0, 1)
            ]
        for name in texts(over["by"]) if "by" in over else ():
            key = "context" if name.startswith("context.") else "args"
            self._values[key][name.removeprefix(f"{key}.")] += ["x", "y"] * (name != "target")

    def draw(self, key: str, piece: Piece | None, random: Random) -> dict[str, Any]:
        """Arguments that pass the piece's tests, if it can; or a context."""
        data = {**USUAL.get(piece.op, {})} if piece else {}
        for field, values in self._values[key].items():
            tests = [test for test in piece.tests if test.field == field] if piece else []
            odd = ["x", 1, MISSING] if field not in data and random.random() < 0.3 else []
            passing = [it for it in (*values, *odd) if all(test.check(it) for test in tests)]
            if values and (value := random.choice(passing + odd or values)) is not MISSING:
                data = put(data, field.split("."), value)
        return data
