"""Budgets, as people write them."""

from collections.abc import Mapping
from typing import Any

from libos.capabilities.allowances import USUAL, parse_limit
from libos.errors import BadInput

SCALE = {"calls": 1, "tokens": 1, "processes": 1, "depth": 1, "repeats": 1}
SCALE |= {"usd": 1_000_000, "time": 1000}
SCALE |= {f"exec.{name}": 1000 if name == "time" else 1 for name in USUAL}  # of each command
"""Records hold integers, so money is counted in millionths and time in milliseconds."""


def parse_budget(spec: Mapping[str, Any]) -> dict[str, int]:
    if not isinstance(spec, Mapping):
        raise BadInput(f"budget: expected a mapping such as {{calls: 200}}, not {spec!r}.")
    return {name: _parse_amount(name, amount) for name, amount in spec.items()}


def _parse_amount(name: str, amount: Any) -> int:
    if name not in SCALE:
        raise BadInput(f"budget.{name}: unknown. Use one of {', '.join(SCALE)}.")
    if name == "time" or name.startswith("exec."):
        try:
            return parse_limit(name.removeprefix("exec."), amount)
        except BadInput as error:
            raise BadInput(f"budget.{name}: {error}.") from None
    if type(amount) not in ((int, float) if name == "usd" else (int,)) or not 0 <= amount <= 10**12:
        kind = "number" if name == "usd" else "whole number"
        raise BadInput(f"budget.{name}: expected a {kind} from 0 to 10^12, not {amount!r}.")
    scaled: int = round(amount * SCALE[name])
    return scaled
