"""What a model's tokens cost, in millionths of a dollar."""

from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from functools import lru_cache, partial
from math import ceil
from typing import Any

from libos import limits
from libos.documents import Problem, unknown
from libos.errors import BadInput

KINDS = ("input", "output", "cache_read", "cache_write")

Price = Callable[[Mapping[str, int]], int]
"""From counts by kind, where `input` includes the cached tokens."""


def price_of(model: str, settings: Mapping[str, Any]) -> Price | None:
    if rates := settings.get("prices", {}).get(model):
        return partial(_at_rates, rates)
    return _published(model)


def _at_rates(rates: Mapping[str, float], counts: Mapping[str, int]) -> int:
    cached = counts.get("cache_read", 0) + counts.get("cache_write", 0)
    counts = {**counts, "input": counts["input"] - cached}
    return ceil(sum(Decimal(str(rates.get(it, rates["input"]))) * counts[it] for it in counts))


@lru_cache(maxsize=256)
def _published(model: str) -> Price | None:
    """From the data inside genai-prices, which fetches nothing unless `UpdatePrices` is started."""
    from genai_prices import Usage, calc_price

    provider, _, name = model.partition(":")

    def price(counts: Mapping[str, int]) -> int:
        usage = Usage(**{f"{kind}_tokens": count for kind, count in counts.items()})
        return ceil(calc_price(usage, name, provider_id=provider).total_price * 1_000_000)

    try:
        # A model that is listed with no price for its replies is not thereby free.
        billed = "input" if "embedding" in name else "output"
        return price if price({"input": 0, "output": 0, billed: 1_000_000}) else None
    except LookupError:
        return None


def setting_problems(key: str, value: Any) -> Iterator[Problem]:
    from libos.models.providers import check_name

    if not isinstance(value, Mapping):
        yield (), 'expected a mapping such as {"openai:NAME": {input: 0.5, output: 1.5}}'
        return
    for model, rates in value.items():
        try:
            check_name(str(model))
        except BadInput as error:
            yield (model,), str(error)
        if not isinstance(rates, Mapping) or not {"input", "output"} <= rates.keys():
            yield (model,), "expected `input` and `output`, in dollars per million tokens"
            continue
        for kind, rate in rates.items():
            if kind not in KINDS:
                yield (model, kind), unknown("key", str(kind), KINDS)
            elif type(rate) not in (int, float) or not 0 <= rate <= limits.PRICE_USD:
                yield (
                    (model, kind),
                    f"expected dollars per million tokens, from 0 to {limits.PRICE_USD}",
                )
