import threading

import pytest

import libos
from tests.scripted_model import Say, ScriptedModel
from tests.stores import alter

GRANTS = [{"op": "model", "target": "openai:scripted"}]


async def converse(proc, turns):
    messages = [{"role": "system", "content": "Be brief."}]
    for turn in range(turns):
        messages.append({"role": "user", "content": f"{turn:0200}"})
        messages.append((await proc.model(messages)).message)
    return messages


@pytest.mark.slow
@pytest.mark.sqlite
async def test_each_message_is_stored_once_so_storage_grows_with_the_turns(open_kernel, tmp_path):
    sizes = []
    for turns in (0, 40, 80):
        home = tmp_path / str(turns)
        with ScriptedModel([f"reply {turn:0194}" for turn in range(turns)]):
            async with open_kernel(home=home) as kernel, kernel.attach("a", grants=GRANTS) as proc:
                messages = await converse(proc, turns)
        sizes.append(sum(path.stat().st_size for path in home.glob("log.db*")))
    assert 1.8 < (sizes[2] - sizes[0]) / (sizes[1] - sizes[0]) < 2.2
    alter(home, "PRAGMA secure_delete = ON; VACUUM")  # a moved row can leave a copy in its page
    stored = (home / "log.db").read_bytes()
    assert {stored.count(message["content"].encode()) for message in messages} == {1}

    async def again(proc, goal):
        assert await converse(proc, 80) == messages

    kernel = open_kernel(home=home)
    assert (await kernel.replay_async(proc.pid, again)).steps == 80
    with ScriptedModel(["forked"]):
        fork = kernel.attach(kernel.fork(proc.pid, at=3), resume=True)
        async with kernel, fork:
            assert (await converse(fork, 4))[-2:] == [
                messages[7],
                {"role": "assistant", "content": "forked"},
            ]


async def test_tokens_are_charged_for_whole_broken_and_abandoned_replies(kernel):
    hold = threading.Event()
    script = [Say("one", tokens=(10, 5)), Say("cut", broken="drop"), Say("slow", hold=hold)]
    spent = []
    with ScriptedModel(script):
        async with kernel, kernel.attach("a", grants=GRANTS, budget={"tokens": 1000}) as proc:
            await proc.model("hi")
            spent.append(kernel.show("a").spent["tokens"])
            with pytest.raises(libos.ModelError):
                await proc.model("hi")
            spent.append(kernel.show("a").spent["tokens"])
            with pytest.raises(TimeoutError):
                async with proc.timeout(0.2):
                    await proc.model("hi")
            hold.set()
            spent.append(kernel.show("a").spent["tokens"])
            kernel.grant("a", budget={"tokens": spent[-1]})
            with pytest.raises(libos.BudgetExceeded, match="tokens"):
                await proc.model("hi")
    assert 15 == spent[0] < spent[1] < spent[2]


async def test_no_model_runs_under_a_money_budget_or_without_a_grant(kernel):
    with ScriptedModel() as model:
        async with kernel.attach("a", grants=GRANTS, budget={"usd": 2}) as proc:
            with pytest.raises(libos.BudgetExceeded, match="no price"):
                await proc.model("hi")
            with pytest.raises(libos.Denied, match="No grant"):
                await proc.model("hi", model="openai:other")
    assert model.requests == []
