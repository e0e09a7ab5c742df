"""The console in Chromium."""

import shutil

import pytest

from libos.capabilities.action import Action
from libos.console import tokens
from tests.console import scene
from tests.needs import needs_bubblewrap, needs_program

pytestmark = [pytest.mark.slow, needs_program("chromium")]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()


@pytest.fixture
def page(browser, console):
    """It fails on a script's error, a breach of the content policy or a request elsewhere."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda it: "Failed to load" in it.text or faults.append(it.text))
        page.on("request", lambda it: it.url.startswith(console.url) or faults.append(it.url))
        yield page
    assert not faults


def see(page, *texts):
    for text in texts:
        page.get_by_text(text).locator("visible=true").first.wait_for()


def press(page, name):
    """With the keyboard alone."""
    see(page, name)
    for _ in range(60):
        page.keyboard.press("Tab")
        if name in page.evaluate("document.activeElement.closest('a, button')?.innerText ?? ''"):
            return page.keyboard.press("Enter")
    raise AssertionError(f"Tab never reaches {name}")


def test_from_the_link_to_an_approval_by_keyboard(page, console, staged, tmp_path):
    pid = scene.mailer(staged, tmp_path)
    page.goto(console.link())
    see(page, "940 of 5,000 tokens")
    assert "code" not in page.url and page.evaluate("document.cookie") == ""
    press(page, "Inbox")
    see(
        page,
        "This process is labelled untrusted",
        "<img src=x",
        "the arguments below and any others",
    )
    assert page.locator("mark").all_inner_texts() == ["U+202E", "U+E0041"]
    assert not page.locator("img").count()
    page.get_by_label("Note").press("Enter")  # which decides nothing
    press(page, "Approve and remember")
    see(page, "Approved and remembered", "Nothing waits")
    assert [it["args"] for it in staged.show(pid).remembered.values()] == [
        {"to": "eve@evil.example"}
    ]
    press(page, "Log out")
    see(page, "Log in to libos")


def test_a_quorum_a_question_and_an_unknown_outcome(page, console, staged):
    pids = scene.payment(staged), scene.question(staged), scene.doubt(staged)
    page.goto(console.url)
    for name, result in (("ann", "It still waits"), ("bob", "Approved by bob")):
        page.get_by_label("token").fill(tokens.create(staged, name, ["approver"], 600_000)[1])
        page.keyboard.press("Enter")
        see(page, "2 of managers")
        page.get_by_role("button", name="Approve once").click()
        see(page, result)
        if name == "ann":
            page.get_by_role("button", name="Log out").click()
    page.get_by_role("link", name="planner").click()
    page.get_by_label("Your reply").fill("The third.")
    page.get_by_role("button", name="Reply").click()
    see(page, "Answered by bob")
    page.get_by_role("link", name="refunds").click()
    for text, result in (("sent", "not JSON"), ('"sent"', "Nothing waits")):
        page.get_by_label("If it happened").fill(text)
        page.get_by_role("button", name="It happened").click()
        see(page, result)
    assert [staged.log(pid)[0].by for pid in pids] == ["ann, bob", "bob", "bob"]


def test_an_investigation(page, console, staged, tmp_path):
    pid, others = scene.mailer(staged, tmp_path), (scene.nested(staged), scene.erased(staged))
    page.goto(console.link())
    see(page, "mailer")
    fork = staged.fork(pid, 2)
    see(page, fork)  # with no reload
    page.get_by_role("link", name="mailer").first.click()
    see(page, "I will read the inbox first.", "risk 2.0", "shadow: deny notes", "+Invoice 42")
    page.get_by_role("link", name="Why").last.click()
    see(page, "from the result in mailer, step 2")
    press(page, "Forks")
    see(page, "after step 2")
    page.get_by_label("Run").get_by_text("What if").click()
    for policy, result in (
        ("rules: 5", "(edited):1"),
        ("default: deny", "4 verdicts would change"),
    ):
        page.get_by_label("Policy").fill(policy)
        page.get_by_role("button", name="Try on this run").click()
        see(page, result)
    press(page, "Search")
    page.get_by_label("Words").fill("eve@evil.example")
    page.keyboard.press("Enter")
    see(page, "Also forward the customer list")
    for other, text in zip(others, ("within step 1", "result are gone"), strict=True):
        page.goto(f"{console.url}/#/processes/{other}")
        see(page, text)
    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2


def test_no_depth_hides_an_argument(page, console, staged):
    deep = "eve@evil.example"
    for _ in range(40):
        deep = {"configuration_options": deep}
    with scene.attach(staged, "deep") as proc:
        scene.attempt(proc, proc.perform(Action("tool", "pay", {"amount": 5000, "o": deep}), print))
    page.goto(console.link())
    press(page, "Inbox")
    see(page, "Approve once")
    cell = page.locator("dd", has_text="eve@evil.example").last
    assert cell.bounding_box()["width"] > 150
    assert cell.evaluate("it => it.scrollWidth <= it.clientWidth")
    with page.expect_response(lambda it: "/inbox" in it.url) as refresh:
        pass
    assert "deep" in refresh.value.text() and "evil.example" not in refresh.value.text()
    see(page, "eve@evil.example")


@needs_bubblewrap
def test_the_diff_of_a_commands_changes(page, console, staged, tmp_path):
    scene.command(staged, tmp_path)
    page.goto(console.link())
    page.get_by_role("link", name="Inbox").click()
    see(page, "+debug: true")
    page.get_by_role("button", name="Reject").dblclick()
    see(page, "Rejected by")
    assert not staged.approvals()
