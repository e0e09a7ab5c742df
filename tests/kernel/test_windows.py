"""`over`: what counts, for how long, and that no race, restart or edit loses any of it."""

import asyncio
import subprocess
import sys
from decimal import Decimal

import pytest

import libos
from libos.kernel import tallies
from libos.kernel.tallies import STRETCH
from tests.needs import needs_bubblewrap
from tests.stores import alter


def cap(over, more="effect: deny"):
    return f"rules:\n- {{id: cap, op: tool, target: pay, {more}, over: {{{over}}}}}\n"


DAILY = cap("sum: amount, max: 1000, per: 24h")


def pay(to: str = "a", amount=0):
    return "paid"


def attach(kernel, name="me", **how):
    return kernel.attach(name, [pay], on_defer="raise", **how)


def test_a_payment_split_under_its_limit_is_stopped_and_honest_ones_are_not(under, attempt, clock):
    kernel = under(DAILY + "- {id: one, effect: deny, op: tool, args: {amount: {gt: 500}}}")
    with attach(kernel, "thief") as proc:
        assert attempt(proc, "pay", amount=1800) == "deny"
        assert [attempt(proc, "pay", amount=450) for _ in range(4)] == ["permit"] * 2 + ["deny"] * 2
    with attach(kernel, "accomplice") as proc:
        assert [attempt(proc, "pay", amount=n) for n in (101, 100, 1)] == ["deny", "permit", "deny"]
    with attach(kernel, "honest") as proc:
        for _ in range(30):
            clock.now += 24 * 3600
            assert [attempt(proc, "pay", amount=450) for _ in range(2)] == ["permit"] * 2


@pytest.mark.parametrize("amount", [-1, float("nan"), float("inf"), "5", None, True, [1], 10**400])
def test_an_amount_that_is_no_amount_trips_it(under, attempt, amount):
    with attach(under(DAILY)) as proc:
        assert attempt(proc, "pay", amount=amount) == "deny"


def test_sums_are_exact_and_an_approved_negative_takes_nothing_off(under, attempt):
    kernel = under(cap("sum: amount, max: 0.6, per: 1h", "effect: defer"))
    with attach(kernel) as proc:
        assert {attempt(proc, "pay", amount=n) for n in (0.1, 0.2, Decimal("0.3"))} == {"permit"}
        assert attempt(proc, "pay", amount=-5) == "defer"
        kernel.approve(kernel.approvals()[0].id)
        assert [attempt(proc, "pay", amount=n) for n in (-5, 1e-12)] == ["permit", "defer"]


@pytest.mark.parametrize(
    ("over", "second"),
    [
        ("scope: store", "deny"),
        ("scope: process", "permit"),
        ("scope: tree", "permit"),
        ("by: context.customer", "permit"),
        ("by: context.tenant", "deny"),
        ("by: args.to", "deny"),
        ("by: [to, context.customer]", "permit"),
    ],
)
def test_scopes_and_keys(under, attempt, over, second):
    kernel = under(cap(f"max: 1, per: 1h, {over}"))
    with attach(kernel, context={"customer": 1, "tenant": "x"}) as proc:
        assert [attempt(proc, "pay", to="Bob") for _ in range(2)] == ["permit", "deny"]
    with attach(kernel, context={"customer": 2, "tenant": "x"}) as proc:
        assert attempt(proc, "pay", to=" bob") == second


def test_a_missing_key_trips_it(under):
    with attach(under(cap("max: 5, per: 1h, by: context.customer"))) as proc:
        with pytest.raises(libos.Denied, match="counts by is missing"):
            proc.call_sync("pay")


def test_a_fork_counts_with_its_source(under, attempt):
    kernel = under(cap("max: 1, per: 1h, scope: process"))
    with attach(kernel) as proc:
        proc.call_sync("pay")
    with attach(kernel, kernel.fork(proc.pid, at=0, live=True), resume=True) as fork:
        assert attempt(fork, "pay") == "deny"


def test_a_new_rule_counts_what_came_before_it_but_not_what_it_excuses(open_kernel, under, attempt):
    with attach(open_kernel()) as proc:
        proc.call_sync("pay", amount=700)
        proc.call_sync("pay", to="savings", amount=700)
    rule = cap("sum: amount, max: 1000, per: 1h", "effect: deny, unless: {args: {to: savings}}")
    with attach(under(rule)) as proc:
        assert [attempt(proc, "pay", amount=n) for n in (301, 300)] == ["deny", "permit"]


async def test_open_calls_count(under):
    async def pay(amount: int):
        await asyncio.sleep(0.01)

    async with under(DAILY).attach("me", [pay]) as proc:
        calls = (proc.call("pay", amount=70) for _ in range(50))
        assert (await asyncio.gather(*calls, return_exceptions=True)).count(None) == 14


def test_an_unknown_outcome_counts_and_its_retry_counts_once(under, attempt):
    errors = [TimeoutError()]

    def pay(amount: int):
        if errors:
            raise errors.pop()

    kernel = under(DAILY)
    with kernel.attach("me", [pay], on_defer="raise") as proc:
        assert [attempt(proc, "pay", amount=n) for n in (600, 601)] == ["defer", "deny"]
        kernel.resolve(kernel.approvals()[0].id, "retry")
        assert [attempt(proc, "pay", amount=n) for n in (600, 400, 1)] == ["permit"] * 2 + ["deny"]


def test_an_approval_does_not_outlast_the_room_for_it(under, attempt):
    kernel = under(DAILY + "- {id: big, effect: defer, op: tool, args: {amount: {gt: 600}}}")
    with attach(kernel) as proc:
        assert [attempt(proc, "pay", amount=n) for n in (700, 500)] == ["defer", "permit"]
        kernel.approve(kernel.approvals()[0].id)
        assert attempt(proc, "pay", amount=700) == "deny"


PAYER = """
import libos
def pay(amount: int): print(amount)
with libos.Kernel("policy.yaml") as kernel, kernel.attach("me", [pay]) as proc:
    proc.call_sync("pay", amount=0)
    input()
    for _ in range(200):
        try: proc.call_sync("pay", amount=3)
        except libos.Denied: pass
"""


@pytest.mark.slow
def test_it_is_exact_across_os_processes(under):
    kernel, pipes = under(DAILY), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    payers = [subprocess.Popen([sys.executable, "-uc", PAYER], **pipes) for _ in range(4)]
    for payer in payers:
        payer.stdout.readline()
    for payer in payers:
        payer.stdin.write(b"\n")
        payer.stdin.flush()
    assert sum(int(n) for payer in payers for n in payer.communicate()[0].split()) == 999
    kernel.verify()


@pytest.mark.slow
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1",
        "DELETE FROM tallies WHERE stretch = 1",
        "UPDATE tallies SET data = substr(data, 1, 1)",
        "UPDATE tallies SET stretch = stretch + 1000 WHERE stretch = 0",
    ],
)
def test_no_change_to_what_is_kept_lowers_a_count(under, attempt, home, sql):
    with under(DAILY) as kernel, attach(kernel) as proc:
        for _ in range(2 * STRETCH):
            proc.call_sync("pay", amount=1)
    assert alter(home, "SELECT count(*) FROM tallies")[0][0] >= 3
    alter(home, sql)
    for room in (1000 - 2 * STRETCH, 0):
        with attach(under(DAILY)) as proc:
            assert [attempt(proc, "pay", amount=n) for n in (room + 1, room)] == ["deny", "permit"]


def test_a_span_kept_as_totals_ages_out_one_call_at_a_time(under, attempt, clock, monkeypatch):
    monkeypatch.setattr(tallies, "STRETCH", 4)
    monkeypatch.setattr(tallies, "SPAN", 4)
    policy, began = cap("sum: amount, max: 30, per: 1h, by: [args.to, target]"), clock.now
    with under(policy) as kernel, attach(kernel) as proc:
        for minute in range(30):
            clock.now = began + 60 * minute
            proc.call_sync("pay", amount=1)
    with attach(kernel := under(policy)) as proc:
        assert attempt(proc, "pay", amount=1) == "deny"
        (tally,) = kernel._journal().tallies.values()
        assert tally.exact_until <= (began + 3600 + 60 * 8) * 1000
        for minute in range(30):
            clock.now = began + 3601 + 60 * minute
            assert [attempt(proc, "pay", amount=n) for n in (2, 1)] == ["deny", "permit"]


def test_each_file_of_one_call_counts(under, attempt, write, folder):
    for n in range(5):
        write(f"work/many/{n}", "x")
    write("work/one", "x")
    kernel = under("rules: [{id: few, effect: deny, op: fs.write, over: {max: 3, per: 1h}}]")
    with attach(
        kernel, grants=[{"op": ["fs.read", "fs.write"]}], workspace=folder / "work"
    ) as proc:
        assert attempt(proc, proc.fs.delete("many")) == "deny"
        assert attempt(proc, proc.fs.delete("one")) == "permit"


@pytest.mark.parametrize("page", [3, 2000])
@pytest.mark.parametrize(
    "text", [cap("max: 2, per: 1h"), "rules: [{id: no, effect: deny, op: tool}]"]
)
def test_what_if_on_a_fork_lists_its_own_past_however_it_is_paged(under, monkeypatch, page, text):
    monkeypatch.setattr("libos.kernel.review.PAGE", page)
    kernel = under("rules: []")
    with attach(kernel, "other") as other, attach(kernel, session=True) as proc:
        for _ in range(4):
            other.call_sync("pay"), proc.call_sync("pay")
    policy = libos.Policy.parse(f"default: permit\n{text}")
    first = 2 if "over" in text else 1
    for pid, last in ((proc.pid, 4), (kernel.fork(proc.pid, at=3), 3)):
        changed = [(it.pid, it.step) for it in kernel.what_if(pid, policy)]
        assert changed == [(proc.pid, step) for step in range(first, last + 1)]


@pytest.mark.slow
@needs_bubblewrap
def test_the_files_of_a_command_count(under, attempt, write, folder):
    write("work/a", "x")
    text = "rules: [{id: few, effect: deny, op: fs.write, over: {max: 3, per: 1h}}]"
    grants = [{"op": ["fs.read", "fs.write", "exec"]}]
    for commands, verdicts in (("1 2 3 4,1 2", ["deny", "permit"]), ("5 6,5", ["deny", "permit"])):
        with attach(kernel := under(text), grants=grants, workspace=folder / "work") as proc:
            assert [attempt(proc, proc.exec(f"touch {c}")) for c in commands.split(",")] == verdicts
    changed = kernel.what_if(proc.pid, libos.Policy.permissive())
    assert [(each.step, each.op, each.now) for each in changed] == [(1, "fs.write", "permit")]
