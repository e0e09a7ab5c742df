"""The pytest fixture, in a user's project. The first one is the project of docs/recording.md."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.scripted_model import Say, ScriptedModel

pytestmark = pytest.mark.slow
pytest_plugins = ["pytester"]

KEY = "sk-marker-4f9a01c2"
PAGE = (Path(__file__).parents[2] / "docs/recording.md").read_text()
REFUND = [Say(calls=[("refund", {"order": "A-17"})]), "Order A-17 is refunded."]


@pytest.fixture
def run(pytester, monkeypatch):
    """With a script there is a server, and else none and no key."""
    import anthropic  # noqa: F401 (pytester forgets what an inner run imports)
    import genai_prices  # noqa: F401
    import openai.resources  # noqa: F401

    import libos.adapters.core
    import libos.adapters.regression  # noqa: F401

    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(script=None, *options, passes=True):
        with ScriptedModel(script or (), key=script and KEY) as server:
            result = pytester.runpytest_inprocess("-p", "libos.adapters.pytest_plugin", *options)
        assert (result.ret == 0) == passes, result.stdout.str()
        assert len(server.requests) == len(script or ())
        return result.stdout.str()

    return run


@pytest.fixture
def shop(pytester):
    for name, source in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (pytester.path / name).write_text(source)
    return pytester.path


def change(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_the_page_records_once_replays_and_shows_the_first_divergence(run, shop, home):
    assert "recorded " in run(REFUND)
    file = shop / "recordings/test_shop/test_a_refund.yaml"
    recorded = file.read_text()
    assert "Refunded order A-17." in recorded
    assert KEY not in recorded
    assert len(recorded) < 6000
    assert not home.exists()

    change(shop / "shop.py", 'return f"Refunded order {order}."', "raise SystemExit")
    file.write_bytes(b"\xef\xbb\xbf" + recorded.replace("\n", "\r\n").encode())
    assert "recorded " not in run()

    change(shop / "test_shop.py", "Please", "Kindly")
    shown = run(passes=False)
    for line in re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)[0].splitlines():
        assert line.removesuffix("...") in shown
    assert re.search(r"\n-.*Please refund.*\n\+.*Kindly refund", shown)

    change(shop / "shop.py", "raise SystemExit", "return order")
    run(REFUND, "--libos-record")
    run()


def test_ci_records_nothing_nor_does_a_failing_test(run, shop, monkeypatch):
    run(["No."], passes=False)
    monkeypatch.setenv("CI", "true")
    assert "CI makes none" in run(passes=False)
    assert not (shop / "recordings").exists()


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        (
            "if not reply.tool_calls:\n                return reply.content",
            "return 'A-17'",
            "nothing",
        ),
        ("**json.loads(call.function.arguments)", "order='B'", "at args.order"),
        ('"usd": 0.5', '"usd": 5', "other budget"),
        ("Kernel()", "Kernel(libos.Policy.parse('default: deny'))", "is now deny"),
        ("        recording(proc),\n", "", "outside `recording(proc)`"),
        ("    client, ", "    return 'A-17'\n    client, ", "never began"),
    ],
)
def test_any_other_change_fails_though_the_error_is_swallowed(run, shop, old, new, shown):
    run(REFUND)
    change(shop / "shop.py", old, new)
    swallowing = (
        "try:\n        answer('Please refund order A-17.')\n    except Exception:\n        0 #"
    )
    change(shop / "test_shop.py", "assert", swallowing)
    assert shown in run(passes=False)


def test_a_damaged_recording_is_named(run, shop):
    file = shop / "recordings/test_shop/test_a_refund.yaml"
    file.parent.mkdir(parents=True)
    for text in ("", "<<<<<<< HEAD\n: [", "{format: 0}"):
        file.write_text(text)
        assert f"{file} is not a recording" in run(passes=False)


def test_an_adapters_sessions_replay_over_several_turns(run, pytester):
    file = pytester.makepyfile(
        """
        import datetime, openai, libos
        from libos.adapters.core import Sessions

        rule = "{id: big, effect: defer, op: tool, target: pay}"
        sessions = Sessions(libos.Policy.parse(f"{{default: permit, rules: [{rule}]}}"))
        VALUE = (b"\\xff", {1}, datetime.date(2027, 1, 1), "\\x85\\u2028é\\r\\n")

        def chat(id, said, paid):
            with sessions.turn(id, goal=said) as turn:
                messages = [{"role": "user", "content": said}]
                reply = openai.OpenAI().chat.completions.create(model="m", messages=messages)
                for call in reply.choices[0].message.tool_calls or ():
                    pay = lambda args: paid.append(1) or VALUE
                    return turn.call_sync("pay", {"to": VALUE[3]}, pay, id=call.id)
                return reply.choices[0].message.content

        def test_chat(libos_replay):
            paid = []
            said = [chat("7", "Hi", paid), chat(None, "Hi", paid), chat("7", "Hi", paid)]
            assert said == [*"abc"]
            if not libos_replay.replaying:
                try:
                    chat("7", "Pay", paid)
                except libos.Deferred as deferred:
                    sessions.kernel.approve(deferred.id)
            assert chat("7", "Pay", paid) == VALUE
            assert len(paid) == (not libos_replay.replaying)
        """
    )
    run([*"abc", Say(calls=[("pay", {})])])
    run()
    change(file, 'chat(None, "Hi"', 'chat(None, "Ho"')
    assert "now 'Ho'" in run(passes=False)


def test_an_image_replays_from_another_folder_with_its_instructions_of_today(run, pytester):
    old, new = pytester.mkdir("old"), pytester.path / "new"
    (old / "notes.md").write_text("Buy milk.")
    grants = "grants: [{op: fs.read, target: '**'}]"
    (old / "agent.yaml").write_text(f"model: openai:m\ninstructions: Be brief.\n{grants}")
    (old / "test_image.py").write_text(
        "import libos, pathlib\n"
        "def test_it(libos_replay):\n"
        "    here = pathlib.Path(__file__).parent\n"
        "    report = libos.Kernel().run(here / 'agent.yaml', 'Read.', workspace=here)\n"
        "    assert (report.state, report.result) == ('done', 'Milk.')\n"
    )
    run([Say(calls=[("read_file", {"path": "notes.md"})]), "Milk."])
    (old / "notes.md").unlink()
    old.rename(new)
    run()
    change(new / "agent.yaml", "brief", "kind")
    assert "first difference, at args.messages[0].content" in run(passes=False)


def test_the_plugin_is_registered_and_imports_nothing_heavy():
    program = (
        "import sys, importlib.metadata as m\n"
        "m.entry_points(group='pytest11')['libos'].load()\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "libos.adapters.pytest_plugin" in loaded
    assert not {"libos.kernel", "openai", "pydantic", "yaml"} & {*loaded}
