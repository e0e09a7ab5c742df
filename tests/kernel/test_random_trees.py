"""Random spawns, grants, revocations, restrictions, forks and resumes never make anything grow.

Each process pays whoever it is told to. Beside the kernel runs a plain model of the most that each
could be allowed, which shares no code with it.
"""

import random
from collections import Counter

import pytest

NAMES = "abcd"
FREE = [{"op": "spawn", "target": "*"}]
PUPPET = """
    while True:
        do, *args = await proc.recv()
        try:
            if do == "pay":
                await proc.call("pay", to=args[0], amount=args[1])
            elif do == "spawn":
                await proc.spawn("agent", grants=args[0], budget=args[1])
            else:
                await proc.restrict(args[0])
        except libos.Denied:
            pass
"""


def paying(names, **more):
    return {"op": "tool", "target": "pay", "args": {"to": {"in": sorted(names)}}, **more}


class Model:
    """`rights` maps a payee to the operator's grants that it could come from."""

    def __init__(self, rights, payers, cap):
        self.rights, self.cap, self.heirs = rights, cap, []
        self.payers = [*payers, self] if cap is not None else payers  # whose budgets it spends
        self.paid = 0

    def heir(self, names=NAMES, cap=None):
        rights = {name: {*self.rights.get(name, ())} for name in names}
        self.heirs.append(Model(rights, self.payers, cap))
        return self.heirs[-1]

    def revoke(self, id):
        for sources in self.rights.values():
            sources.discard(id)
        for heir in self.heirs:
            heir.revoke(id)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))]
)
def test_authority_uses_and_budget_never_grow(open_kernel, image, ledger, seed):
    rng, kernel = random.Random(seed), open_kernel()
    first = [paying("ab", uses=3), paying("c"), *FREE]
    root = kernel.start(image(PUPPET, f"grants: {first}\nbudget: {{calls: 25}}"))
    models = {root: Model({"a": {"g1"}, "b": {"g1"}, "c": {"g2"}}, [], 25)}
    granted, uses, spent = {root: ["g1", "g2"]}, {"g1": 3}, Counter()

    def tell(pid, *order):
        kernel.send(pid, order)
        assert kernel.resume(pid).state == "waiting"

    for turn in range(45 if seed else 12):
        pid = rng.choice([*models])
        model, names = models[pid], rng.sample(NAMES, rng.choice([1, 1, 2]))
        match rng.choice(
            ["pay"] * 5 + ["spawn"] * 3 + ["fork", "grant", "revoke", "restrict", "new"]
        ):
            case "pay":
                tell(pid, "pay", names[0], turn)
                if f"{names[0]} {turn}" in ledger():
                    sources = model.rights.get(names[0])
                    assert sources, "it paid with no right to"
                    if sources <= uses.keys():
                        spent[frozenset(sources)] += 1
                    for payer in model.payers:
                        payer.paid += 1
                        assert payer.paid <= payer.cap
            case "spawn":
                cap = rng.choice([1, 2, 99])
                tell(pid, "spawn", [paying(names[:1], uses=9), *FREE], {"calls": cap})
                for new in {*kernel.show(pid).children} - models.keys():
                    models[new] = model.heir(names[:1], cap)
            case "fork":  # at its end, or before it had been told anything
                new = kernel.fork(pid, at=rng.choice([None, 0]), live=True)
                models[new] = model.heir()
            case "grant":
                (id,) = kernel.grant(pid, paying(names, uses=1))
                granted.setdefault(pid, []).append(id)
                uses[id] = 1
                for name in names:
                    model.rights.setdefault(name, set()).add(id)
            case "revoke" if pid in granted:
                kernel.revoke(pid, id := rng.choice(granted[pid]))
                model.revoke(id)
            case "restrict":
                tell(pid, "restrict", [paying(names), *FREE])
                model.rights = {name: model.rights.get(name, set()) for name in names}
            case "new":
                kernel.close()
                kernel = open_kernel()
    for sources in spent:
        drawn = sum(count for others, count in spent.items() if others <= sources)
        assert drawn <= sum(uses[id] for id in sources)
    assert len(ledger()) == len({*ledger()}) > 0
    assert kernel.show(root).spent["calls"] <= 25
    assert kernel.verify().records > 20
