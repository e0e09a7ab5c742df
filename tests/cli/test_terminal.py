import pytest

from tests.cli.shell import AGENTCTL, Terminal, agentctl, data, until

slow = pytest.mark.slow
BIG = 'return await proc.call("pay", to="ann", amount=500)'


def test_a_run_asks_in_place_and_a_stray_enter_decides_nothing(agent, ledger):
    image = agent("return await proc.call('pay', to=await proc.ask('Who?'), amount=500)")
    with Terminal(AGENTCTL, "run", image) as terminal:
        terminal.reply("Your answer:", "ann\n")
        terminal.reply("[yes/no/remember]", "\n")
        terminal.expect("[yes/no/remember]")
        assert "  tool pay\n    to: 'ann'\n    amount: 500\n" in terminal.text
        assert ledger() == []
        terminal.type("y\n")
        assert terminal.status() == 0
    assert ledger() == [500]


@slow
def test_requests_come_one_at_a_time_and_typing_ahead_answers_none(agent, ledger):
    image = agent("""
        calls = (proc.call("pay", to="a", amount=amount) for amount in (501, 502))
        await asyncio.gather(*calls, return_exceptions=True)
    """)
    with Terminal(AGENTCTL, "run", image) as terminal:
        terminal.expect("amount: 501")
        terminal.reply("[yes/no/remember]", "y\ny\n")
        terminal.expect("amount: 502")
        terminal.reply("[yes/no/remember]", "no\n")
        assert terminal.status() == 0
    assert ledger() == [501]


@slow
def test_other_calls_go_on_but_print_nothing_while_a_person_decides(agent, kernel, ledger):
    image = agent("""
        async def later():
            while not os.path.exists("go"):
                await asyncio.sleep(0.01)
            await proc.call("echo", value=1)
            await proc.call("pay", to="b", amount=1)
        await asyncio.gather(proc.call("pay", to="a", amount=500), later())
    """)
    with Terminal(AGENTCTL, "run", image) as terminal:
        terminal.expect("[yes/no/remember]")
        open("go", "w").close()
        until(ledger)
        terminal.type("y\n")
        assert terminal.status() == 0
    assert "[yes/no/remember] y\n    2  ok      tool echo" in terminal.text


@slow
def test_an_answer_from_another_terminal_carries_it_on(agent, kernel, ledger):
    with Terminal(AGENTCTL, "run", agent(BIG)) as terminal:
        terminal.expect("[yes/no/remember]")
        agentctl("approve", kernel.approvals()[0].id)
        assert terminal.status() == 0
    assert terminal.text.count("[yes/no/remember]") == 1
    assert ledger() == [500]


@slow
@pytest.mark.parametrize("keys", ["\x03", "\x04", "y\x04"], ids=["Ctrl-C", "EOF", "cut short"])
def test_leaving_the_prompt_leaves_it_resumable(agent, ledger, keys):
    with Terminal(AGENTCTL, "run", agent(BIG)) as terminal:
        terminal.reply("[yes/no/remember]", keys)
        assert terminal.status() == 3
    assert "agentctl resume" in terminal.text
    assert ledger() == []
    with Terminal(AGENTCTL, "resume", "payer") as terminal:
        terminal.reply("[yes/no/remember]", "yes\n")
        assert terminal.status() == 0
    assert ledger() == [500]


@slow
def test_an_unknown_outcome_is_resolved_in_place(agent, ledger):
    agentctl("run", agent("return await proc.call('pay', to='crash', amount=5)"), status=9)
    with Terminal(AGENTCTL, "resume", "payer") as terminal:
        terminal.reply("[done/retry/failed]", "d\n")
        terminal.reply("as JSON", "{oops\n")
        terminal.reply("[done/retry/failed]", "done\n")
        terminal.reply("as JSON", '"by hand"\n')
        assert terminal.status() == 0
    assert data("show", "payer")["result"] == "by hand"
    assert ledger() == [5]


@slow
def test_a_pause_is_announced_and_a_resume_from_elsewhere_carries_it_on(agent, kernel):
    image = agent("while not os.path.exists('go'): await proc.sleep(0.05)")
    with Terminal(AGENTCTL, "run", image) as terminal:
        terminal.expect("sleep")
        kernel.pause("payer")
        terminal.expect("Paused.")
        agentctl("resume", "payer")
        open("go", "w").close()
        assert terminal.status() == 0


@slow
def test_ctrl_c_inside_a_program_that_blocks_shows_no_traceback(agent, kernel):
    image = agent("""
        import signal
        signal.raise_signal(signal.SIGINT)  # the first, which asyncio takes and can't act on
        print("blocking")
        time.sleep(60)
    """)
    with Terminal(AGENTCTL, "run", image) as terminal:
        terminal.reply("blocking", "\x03")
        assert terminal.status() == 130
    assert kernel.show("payer").state == "ready"
