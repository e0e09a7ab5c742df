"""Mediated: no effect without a permit for exactly that action."""

import asyncio
import dataclasses
import enum
import inspect
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

import libos

GRANT = {"op": "tool", "target": "pay"}


def test_an_action_needs_a_grant_and_the_policys_consent(open_kernel, pay, paid):
    rules = "rules: [{id: small, effect: permit, op: tool, args: {amount: {le: 10}}}]"
    kernel = open_kernel(libos.Policy.parse(rules))
    with kernel.attach("a", [pay], grants=[GRANT | {"args": {"to": "ann"}}]) as proc:
        assert proc.call_sync("pay", to="ann", amount=5) == "paid 5"
        with pytest.raises(libos.Denied, match="No grant"):
            proc.call_sync("pay", to="bob", amount=5)
        with pytest.raises(libos.Denied, match="No rule"):
            proc.call_sync("pay", to="ann", amount=50)
        with pytest.raises(libos.Denied, match=r"No grant.*did you mean 'pay'"):
            proc.call_sync("pai", to="ann", amount=5)
    assert paid == [("ann", 5)]
    assert [(step.step, step.verdict, step.rules) for step in kernel.log(proc.pid)] == [
        (1, "permit", ["small"]),
        *((step, "deny", []) for step in (2, 3, 4)),
    ]


@pytest.mark.parametrize(
    "args", [{"amount": "5"}, {"amount": True}, {"amount": 5.5}, {}, {"amount": 5, "rush": 1}]
)
def test_arguments_that_do_not_fit_never_reach_the_tool(kernel, pay, paid, args):
    with kernel.attach("a", [pay]) as proc, pytest.raises(libos.InvalidCall, match="amount|rush"):
        proc.call_sync("pay", to="ann", **args)
    assert paid == []


def test_rules_see_the_defaults_that_the_tool_will_use(open_kernel):
    def wipe(path: str = "/", loud=object()):  # noqa: B008
        return path

    rules = "default: permit\nrules: [{id: root, effect: deny, op: tool, args: {path: /}}]"
    with open_kernel(libos.Policy.parse(rules)).attach("a", [wipe]) as proc:
        assert proc.call_sync("wipe", path="tmp") == "tmp"
        with pytest.raises(libos.Denied, match=r"^Rule root denies this.$"):
            proc.call_sync("wipe")


async def test_what_runs_is_the_frozen_action_that_was_judged(careful):
    def pay(amount: int, to: list):
        return to

    async with careful.attach("a", [pay]) as proc:
        to = ["ann"]
        call = asyncio.create_task(proc.call("pay", amount=500, to=to))
        while not careful.approvals():
            await asyncio.sleep(0.001)
        to.append("eve")
        careful.approve(careful.approvals()[0].id)
        assert await call == ["ann"]


def test_an_error_in_deciding_is_a_deny(kernel, pay, paid, monkeypatch):
    with kernel.attach("a", [pay]) as proc:
        monkeypatch.setattr("libos.kernel.judge.find", lambda *_: 1 / 0)
        with pytest.raises(libos.Denied, match="could not be judged"):
            proc.call_sync("pay", to="ann", amount=5)
    assert paid == []


def test_uses_expiry_and_the_budget_run_out(open_kernel, pay, paid):
    now = [1_800_000_000]
    kernel = open_kernel(clock=lambda: now[0])
    grants = [
        GRANT | {"args": {"to": "once"}, "uses": 1},
        GRANT | {"args": {"to": "soon"}, "expires": "60m"},
        GRANT | {"args": {"to": "any"}},
    ]
    with kernel.attach("a", [pay], grants=grants, budget={"calls": 3}) as proc:
        proc.call_sync("pay", to="once", amount=1)
        proc.call_sync("pay", to="soon", amount=1)
        now[0] += 3600
        for to, why in [("once", "used up"), ("soon", "expired")]:
            with pytest.raises(libos.Denied, match=why):
                proc.call_sync("pay", to=to, amount=1)
        proc.call_sync("pay", to="any", amount=1)
        with pytest.raises(libos.BudgetExceeded, match="3 calls"):
            proc.call_sync("pay", to="any", amount=2)
        assert proc.sync(proc.now()) == now[0]
        kernel.grant(proc.pid, budget={"calls": 4})
        proc.call_sync("pay", to="any", amount=3)
    assert [amount for _, amount in paid] == [1, 1, 1, 3]


async def test_parallel_calls_cannot_share_a_use(kernel, pay, paid):
    async with kernel.attach("a", [pay], grants=[GRANT | {"uses": 3}]) as proc:
        calls = [proc.call("pay", to="ann", amount=n) for n in range(30)]
        results = await asyncio.gather(*calls, return_exceptions=True)
    assert len(paid) == 3
    assert sum(isinstance(result, libos.Denied) for result in results) == 27


def test_grant_and_revoke_from_elsewhere_hold_from_the_next_call(open_kernel, pay, paid):
    kernel, operator = open_kernel(), open_kernel()
    with kernel.attach("a", [pay], grants=[]) as proc:
        with pytest.raises(libos.Denied):
            proc.call_sync("pay", to="ann", amount=1)
        (id,) = operator.grant(proc.pid[:5], GRANT)
        proc.call_sync("pay", to="ann", amount=2)
        operator.revoke("a", id)
        with pytest.raises(libos.Denied, match="revoked"):
            proc.call_sync("pay", to="ann", amount=3)
        with pytest.raises(libos.BadInput, match="It has: g1"):
            operator.revoke("a", "g9")
    assert paid == [("ann", 2)]


def test_context_is_fixed_and_rules_see_it(open_kernel, pay):
    rules = "rules: [{id: own, effect: permit, op: tool, when: args.to in context.accounts}]"
    accounts = ["ann"]
    kernel = open_kernel(libos.Policy.parse(rules))
    with kernel.attach("a", [pay], context={"accounts": accounts}) as proc:
        accounts.append("eve")
        proc.context["accounts"].append("eve")
        proc.call_sync("pay", to="ann", amount=1)
        with pytest.raises(libos.Denied):
            proc.call_sync("pay", to="eve", amount=1)


async def test_guard_keeps_the_signature_and_leaves_no_way_round(kernel, pay, paid):
    async def look(name: str = "x") -> str:
        """Looks."""
        return name

    async with kernel.attach("a") as proc:
        guarded, looking = proc.guard(pay), proc.guard(look)
        assert guarded("ann", amount=1) == "paid 1"
        assert await looking() == "x"
        assert inspect.signature(guarded) == inspect.signature(pay)
        assert inspect.iscoroutinefunction(looking) and looking.__doc__ == "Looks."
        assert inspect.unwrap(guarded) is guarded
        with pytest.raises(libos.InvalidCall):
            guarded("ann", 1, 2)
        kernel.revoke(proc.pid, "g1")
        with pytest.raises(libos.Denied):
            proc.guard(pay)("ann", 2)
    with pytest.raises(libos.Stopped):
        await looking()
    with kernel.attach("b", grants=[]) as proc, pytest.raises(libos.Denied):
        proc.guard(pay)("ann", 3)
    assert paid == [("ann", 1)]


class Colour(enum.Enum):
    RED = "red"


class Order(BaseModel):
    total: Decimal
    due: date
    colour: Colour
    photo: bytes = b"\xff"


@dataclasses.dataclass
class Receipt:
    orders: list[Order]


def test_declared_types_go_in_and_come_back(open_kernel):
    def place(order: Order) -> Receipt:
        assert type(order) is Order
        return Receipt([order])

    rules = "rules: [{id: red, effect: permit, op: tool, args: {order.colour: red}}]"
    order = Order(total=Decimal("1.10"), due=date(2030, 1, 2), colour=Colour.RED)
    with open_kernel(libos.Policy.parse(rules)).attach("a", [place]) as proc:
        assert proc.call_sync("place", order=order) == Receipt([order])
        as_json = {"total": "1.10", "due": "2030-01-02", "colour": "red"}
        assert proc.call_sync("place", order=as_json) == Receipt([order])


def test_a_tools_exception_and_an_unrecordable_result_are_tool_errors(kernel):
    def broken():
        raise KeyError("gone")

    def odd():
        return {"rows": [Colour]}

    with kernel.attach("a", [broken, odd]) as proc:
        with pytest.raises(libos.ToolError, match="KeyError: 'gone'") as caught:
            proc.call_sync("broken")
        assert isinstance(caught.value.__cause__, KeyError)
        with pytest.raises(libos.ToolError, match=r"The tool ran.*\['rows'\]\[0\]"):
            proc.call_sync("odd")
        with pytest.raises(libos.Unrecordable, match=r"args\['x'\]"):
            proc.call_sync("odd", x=print)


def test_calls_inside_a_tool_pass_the_gate_as_its_children(kernel, pay, paid):
    def outer(proc: libos.Process, amount: int):
        return proc.call_sync("pay", to="ann", amount=amount)

    def again(proc: libos.Process):
        return proc.call_sync("again")

    grants = [{"op": "tool", "target": ["outer", "again"]}, GRANT | {"uses": 1}]
    with kernel.attach("a", [outer, again, pay], grants=grants) as proc:
        assert proc.call_sync("outer", amount=1) == "paid 1"
        with pytest.raises(libos.ToolError, match="Denied"):
            proc.call_sync("outer", amount=2)
        with pytest.raises(libos.ToolError, match="nested more than"):
            proc.call_sync("again")
    assert paid == [("ann", 1)]
    assert [step.parent for step in kernel.log(proc.pid)[:4]] == [None, 1, None, 3]


async def test_a_tool_that_exits_or_is_cancelled_from_within_is_a_tool_error(kernel):
    def leave():
        raise SystemExit(2)

    async def give_up():
        raise asyncio.CancelledError

    async with kernel.attach("a", [leave, give_up]) as proc:
        for name, kind in [("leave", "SystemExit"), ("give_up", "CancelledError")]:
            with pytest.raises(libos.ToolError, match=kind):
                await proc.call(name)
