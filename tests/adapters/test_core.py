"""Sessions, turns and keys, with no framework."""

import contextlib
import dataclasses
import enum
import os
import queue
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from unittest import mock

import pytest
from pydantic import BaseModel

import libos
from libos.adapters import core, outcomes
from libos.adapters.core import Sessions
from tests.needs import needs_bubblewrap

CHECKED = """
default: permit
rules: [{id: a, effect: deny, op: tool, target: pay, unless: {after: {op: tool, target: check}}}]
"""


class Colour(enum.Enum):
    RED = "red"


class Receipt(BaseModel):
    colour: Colour
    file: PurePosixPath
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Bundle:
    receipts: list


Pair = namedtuple("Pair", "left right")


class Crash(BaseException):
    pass


def call(turn, pay, amount=5, **how):
    return turn.call_sync("pay", {"to": "ann", "amount": amount}, lambda it: pay(**it), **how)


def unfinished(sessions, work):
    with pytest.raises(Crash), sessions.turn("c", goal="Go.") as turn:
        work(turn)
        raise Crash


@pytest.mark.parametrize("id", ["call_0", None])
def test_a_reused_or_missing_id_is_a_new_call(governing, pay, paid, id):
    for _ in range(2):
        with Sessions(governing).turn("c", goal="Go.") as turn:
            call(turn, pay, id=id), call(turn, pay, id=id), call(turn, pay, 6, id=id)
    assert len(paid) == 6


def test_a_model_that_is_asked_again_repeats_nothing_under_new_ids(governing, pay, paid):
    sessions = Sessions(governing)
    unfinished(sessions, lambda turn: call(turn, pay, id="a"))
    with sessions.turn("c", goal="Go.") as turn:
        assert call(turn, pay, id="b") == "paid 5"
        assert len(paid) == 1
        call(turn, pay, id="c")
    assert len(paid) == 2


def test_a_paused_turn_outlasts_others_and_two_resumes_run_it_once(governing, pay, paid):
    sessions = Sessions(governing)
    with pytest.raises(libos.Deferred) as deferred, sessions.turn("c", goal="Go.") as turn:
        call(turn, pay, 500, id="a")
    with sessions.turn("c", goal="Meanwhile.") as turn:
        call(turn, pay, 5, id="a")
    governing.approve(deferred.value.id)
    for _ in range(2):
        with sessions.turn("c", goal="Go.", resumed=True) as turn:
            assert call(turn, pay, 500, id="a") == "paid 500"
    assert paid == [("ann", 5), ("ann", 500)]


@pytest.mark.parametrize(
    "value",
    [
        Bundle([Receipt(colour=Colour.RED, file=PurePosixPath("a/b"))]),
        {"pairs": {(1, 2)}, "raw": b"\xff", "pair": Pair(1, Colour.RED)},
        ("libos", "builtins:tuple", []),
        ["libos", f"{__name__}:Bundle", {"receipts": []}],
        None,
    ],
)
def test_a_result_is_equal_live_and_recorded(governing, value, monkeypatch):
    sessions, got = Sessions(governing), []
    unfinished(sessions, lambda turn: got.append(turn.call_sync("get", {}, lambda _: value)))
    monkeypatch.setattr(outcomes, "_classes", {})
    unfinished(sessions, lambda turn: got.append(turn.call_sync("get", {}, pytest.fail)))
    assert got == [value, value]
    assert [*map(repr, got)] == [repr(value)] * 2


def test_a_result_that_cannot_come_back_is_named(governing, monkeypatch):
    @dataclasses.dataclass
    class Local:
        n: int

    sessions = Sessions(governing)
    unfinished(sessions, lambda turn: turn.call_sync("get", {}, lambda _: Local(1)))
    monkeypatch.setattr(outcomes, "_classes", {})
    with sessions.turn("c", goal="Go.") as turn:
        with pytest.raises(libos.Unrecordable, match="Local"):
            turn.call_sync("get", {}, pytest.fail)
        with pytest.raises(libos.ToolError, match="The tool ran.*lock"):
            turn.call_sync("other", {}, lambda _: threading.Lock())


def test_an_error_is_of_its_class_live_and_recorded(governing):
    def work(turn):
        with pytest.raises(KeyError) as raised:
            turn.call_sync("get", {}, lambda args: args["gone"])
        texts.append(str(raised.value))

    texts = []
    unfinished(Sessions(governing), work), unfinished(Sessions(governing), work)
    assert texts == ["'gone'"] * 2
    assert len(governing.log(governing.ps()[0].pid)) == 1


def test_the_budget_lasts_across_turns_and_a_kill_is_final(governing, pay, paid):
    sessions = Sessions(governing, budget={"calls": 1})
    with sessions.turn("c") as turn:
        call(turn, pay)
    with pytest.raises(libos.BudgetExceeded), sessions.turn("c") as turn:
        call(turn, pay)
    governing.kill(turn.proc.pid)
    with pytest.raises(libos.Stopped, match="killed"), sessions.turn("c"):
        pytest.fail("the turn began")
    assert len(paid) == 1


def test_context_is_a_conversations_own(governing):
    sessions = Sessions(governing, context=lambda id: {"tenant": id.upper()})
    with core.conversation("a", {"customer": 7}), sessions.turn("other") as turn:
        assert turn.proc.context == {"tenant": "A", "customer": 7}
    with pytest.raises(libos.BadInput, match="can't change"):
        sessions.turn("a", context={"customer": 8}).open()
    with sessions.turn(turn.proc.pid) as another:  # an id from outside names no process
        assert another.proc.pid != turn.proc.pid


def test_a_sub_agents_own_policy_is_never_passed_over(governing):
    with Sessions(governing).turn("c") as turn:
        for alike in (Sessions(governing), Sessions()):
            with alike.turn("other", goal="From a model.") as inner:
                assert inner.proc is turn.proc
        with pytest.raises(libos.BadInput, match="policy"):
            Sessions(libos.Policy.parse("default: deny")).turn().open()


def test_the_wait_for_another_turn_is_bounded(governing, monkeypatch):
    monkeypatch.setattr(libos.limits, "TURN_WAIT_SECONDS", 0.01)
    Sessions(governing).turn("c").open()
    with pytest.raises(libos.BadInput, match="another turn"):
        Sessions(governing).turn("c").open()


def test_a_signal_is_raised_again_from_the_record(governing):
    def hand_over(_):
        ran.append(1)
        raise KeyError(Colour.RED)

    def work(turn):
        with pytest.raises(KeyError) as raised:
            turn.call_sync("go", {}, hand_over, pauses=(LookupError,), signals=(KeyError,))
        assert raised.value.args == (Colour.RED,)

    ran = []
    unfinished(Sessions(governing), work), unfinished(Sessions(governing), work)
    assert ran == [1]


def test_turns_with_the_same_message_replay(governing, pay, paid):
    async def program(proc, goal):
        for _ in range(2):
            with core.within(proc), sessions.turn(goal="Go.") as turn:
                got.append(call(turn, pytest.fail, id="a"))

    sessions, got = Sessions(governing), []
    for _ in range(2):
        with sessions.turn("c", goal="Go.") as turn:
            call(turn, pay, id="a")
    governing.replay(turn.proc.pid, program)
    assert got == ["paid 5"] * 2


def test_a_run_with_no_conversation_ends_its_process(governing):
    with Sessions(governing).turn(goal="Hello."):
        pass
    assert [each.state for each in governing.ps(all=True)] == ["done"]


@pytest.mark.slow
def test_forked_workers_take_turns_in_one_conversation(governing, tmp_path):
    sessions, order = Sessions(governing), tmp_path / "order"

    def work(name):
        def note(_):
            with order.open("a") as file:
                file.write(name)

        with sessions.turn("c", goal=name) as turn:
            for _ in range(20):
                turn.call_sync("note", {}, note)

    work("p")
    children = []
    for name in "ab":
        if not (pid := os.fork()):
            try:
                work(name)
            finally:
                os._exit(0)
        children.append(pid)
    for pid in children:
        os.waitpid(pid, 0)
    assert order.read_text() in ["".join(name * 20 for name in it) for it in ("pab", "pba")]
    assert len(governing.ps()) == 1
    governing.verify()


@pytest.mark.slow
@needs_bubblewrap
def test_the_sandboxed_tools_are_judged_as_their_ops(governing, tmp_path):
    (tmp_path / ".env").write_text("marker")
    tools = {tool.__name__: tool for tool in core.sandbox_tools()}
    with Sessions(governing, workspace=tmp_path).turn("c") as turn:

        def use(name, **args):
            return turn.call_sync(name, args, pytest.fail, declared=tools[name])

        use("write_file", path="a", content="one")
        assert "Exit status 0" in use("run_command", command="cat a a > b")
        assert use("read_file", path="b") == "oneone"
        assert use("run_python", code="import libos; print(libos.fs.read('b'))") == "oneone\n"
        with pytest.raises(core.REFUSED) as refused:
            use("read_file", path=".env")
    assert core.explain(refused.value).startswith("Denied: ")
    ops = [step.op for step in governing.log(turn.proc.pid)]
    assert "exec" in ops and "tool" not in ops
    assert not (tmp_path / "a").exists()
    with pytest.raises(libos.BadInput, match="adapter"):
        tools["read_file"](path="b")


def test_a_request_to_retry_is_no_success(home, pay, paid):
    def check(args):
        raise LookupError("It failed.")

    with libos.Kernel(libos.Policy.parse(CHECKED), home) as kernel, Sessions(kernel).turn() as turn:
        with pytest.raises(LookupError, match="It failed"):
            turn.call_sync("check", {}, check, signals=(LookupError,))
        with pytest.raises(libos.Denied):
            call(turn, pay)
        turn.call_sync("check", {}, lambda _: None)
        call(turn, pay)
    assert paid == [("ann", 5)]


def test_a_repeated_turn_keeps_the_denial_that_it_went_on_from(home, pay, paid):
    def work(turn):
        with pytest.raises(libos.Denied):
            call(turn, pay)
        turn.call_sync("check", {}, lambda _: None)
        call(turn, pay)

    with libos.Kernel(libos.Policy.parse(CHECKED), home) as kernel:
        for _ in range(2):
            unfinished(Sessions(kernel), work)
    assert paid == [("ann", 5)]


def test_a_recorded_error_is_of_its_own_class_among_namesakes(governing):
    kinds = [type("Refused", (Exception,), {"__module__": name}) for name in ("one", "two")]

    def work(turn):
        for kind in kinds:
            with pytest.raises(kind):
                turn.call_sync(kind.__module__, {}, mock.Mock(side_effect=kind("No.")))

    for _ in range(2):
        unfinished(Sessions(governing), work)


@pytest.mark.parametrize("way", ["pool", "thread"])
def test_a_turn_follows_its_work_to_another_thread(governing, pay, paid, way):
    def sub_agent():
        with pytest.raises(libos.Denied):
            core.active().call_sync("pay", {"to": "old"}, lambda it: pay(**it))

    def tool(_):
        if way == "pool":
            return pool.submit(sub_agent).result()
        (thread := threading.Thread(target=sub_agent)).start()
        thread.join()

    over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with Sessions(governing).turn("c") as turn:
            turn.call_sync("delegate", {}, tool)
            late = pool.submit(lambda: over.wait() and call(core.active(), pay))
        over.set()
        assert isinstance(late.exception(), libos.LibosError)
        assert pool.submit(core.active).result() is None
    steps = [it for it in governing.log(turn.proc.pid) if it.op == "tool"]
    assert [(it.outcome, it.parent) for it in steps] == [("ok", None), ("denied", 1)] and not paid


@pytest.mark.parametrize("daemon", [None, "argument", "attribute"])
async def test_a_thread_is_followed_unless_it_was_made_a_daemon(governing, daemon):
    def tool(_):
        assert threading.current_thread().daemon
        given = {"daemon": True} if daemon == "argument" else {}
        thread = threading.Thread(target=lambda: seen.append(bool(core.active())), **given)
        if daemon == "attribute":
            thread.daemon = True
        thread.start()
        thread.join()

    seen = []
    async with Sessions(governing).turn("c") as turn:
        await turn.call("delegate", {}, tool)
    assert seen == [not daemon]


def test_a_worker_that_one_conversation_has_started_keeps_others_apart(governing):
    def serve():
        for job in iter(jobs.get, None):
            done.put(job())

    def run():
        with Sessions(governing).turn("bob") as turn:
            return turn.conversation

    def ask(job):
        jobs.put(job)
        return done.get(timeout=5)

    @contextlib.contextmanager
    def worker():
        (thread := threading.Thread(target=serve)).start()
        try:
            yield
        finally:
            jobs.put(None)
            thread.join()

    jobs, done = queue.Queue(), queue.Queue()
    with core.conversation("ann", {"tenant": "acme"}), worker():
        assert ask(run) == "bob"
    with Sessions(governing).turn("ann"), worker():
        assert ask(core.conversation("cy")(run)) == "cy"
        assert ask(core.conversation("ann")(run)) == ask(run) == "ann"  # as sub-agents


def test_a_job_that_outlives_its_turn_can_name_a_conversation(governing, pay, paid):
    def job():
        over.wait()
        with core.conversation("c"), Sessions(governing).turn() as turn:
            call(turn, pay)

    over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with Sessions(governing).turn("c"):
            late = pool.submit(job)
        over.set()
        late.result()
    assert len(paid) == 1


def test_a_call_that_never_got_on_record_hides_none_that_ran(governing, pay, paid):
    sessions, turns = Sessions(governing), []
    unfinished(sessions, turns.append)

    def again(turn):
        with pytest.raises(libos.LibosError):
            call(turns[0], pay, id="late")
        call(turn, pay, id="a")

    unfinished(sessions, again)
    unfinished(sessions, lambda turn: call(turn, pay, id="b"))
    assert len(paid) == 1


def test_an_agent_for_each_request_opens_the_store_once(home, tmp_path):
    def request():
        with Sessions(policy).turn():
            return len(os.listdir("/dev/fd"))

    (policy := tmp_path / "policy.yaml").write_text("default: permit")
    first, *_, last = [request() for _ in range(5)]
    assert last <= first


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"budgte": {}}, "budget"),
        ({"context": "acme"}, "mapping"),
        ({"name": "a:b"}, "colon"),
        ({"policy": {"default": "permit"}}, "libos.Policy"),
    ],
)
def test_a_wrong_option_is_refused_at_set_up(home, given, said):
    with pytest.raises(libos.BadInput, match=said):
        Sessions(**given)


def test_a_conversations_name_follows_a_run_to_a_pool(governing):
    def run():
        with Sessions(governing).turn("everyone") as turn:
            return turn.conversation

    with ThreadPoolExecutor(1) as pool:
        with core.conversation("ann"):
            assert pool.submit(run).result() == "ann"
        assert pool.submit(run).result() == "everyone"
