import os

import pytest

import libos

PROGRAM = "async def main(proc, goal):\n    return goal\ndef plain(proc, goal): ...\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a", r"agent.yaml:1: an image has"),
        ("program: a.py:main\nmodel: openai:x", r":2: model: an image has"),
        ("program: a.py:main\ntols: []", r":2: tols: .*did you mean 'tools'"),
        ("program: a.py", r":1: program: write FILE.py:FUNCTION"),
        ("program: gone.py:main", r"there is no file"),
        ("program: a.py:mian", r"did you mean 'main'"),
        ("program: a.py:plain", r"must be `async def"),
        ("program: broken.py:main", r"broken.py:2: ZeroDivisionError"),
        ("program: a.py:main\ngrants:\n - {op: tool}\n - {op: toll}", r":4: grants\[1\].op"),
        ("program: a.py:main\ngrants:", r":2: grants: is empty"),
        ("program: a.py:main\nbudget: {calls: many}", r":2: budget.calls: expected a whole"),
        ("program: a.py:main\npolicy: gone.yaml", r"gone.yaml"),
        ("model: gpt", r":1: model: .*openai:NAME"),
        ("program: a.py:main\ntools: a.py:plain", r":2: tools: must be a list"),
        ("command: [sleep, 5]", r":1: command\[1\]: must be text"),
        ("program: a.py:main\nname: [a]", r":2: name: must be text"),
        ("program: a.py:main\ngrants: [tool]", r":2: grants\[0\]: must be a mapping"),
        ("program: a.py:main\nbudget: 5", r":2: budget: must be a mapping"),
        ("- a list", r"must be a mapping"),
    ],
)
def test_a_broken_image_names_its_line_and_starts_nothing(kernel, write, home, text, message):
    write("a.py", PROGRAM)
    write("broken.py", "\n1 / 0")
    write("agent.yaml", text)
    with pytest.raises(libos.BadInput, match=message):
        kernel.run("agent.yaml")
    assert not home.exists()


def test_paths_are_relative_to_the_image_and_loading_leaves_no_litter(kernel, write, folder):
    write("app/sibling_of_image.py", "WORD = 'hello '")
    program = "from sibling_of_image import WORD\n" + PROGRAM.replace("return", "return WORD +")
    write("app/a.py", program)
    path = folder / "app/agent.yaml"
    path.write_bytes(b"\xef\xbb\xbfprogram: a.py:main\r\ntools:\r\n")
    report = kernel.run(path, "you")
    assert (report.name, report.result) == ("agent", "hello you")
    assert sorted(os.listdir(folder / "app")) == ["a.py", "agent.yaml", "sibling_of_image.py"]


def test_a_result_that_cannot_be_recorded_fails_the_process_by_name(kernel, image):
    report = kernel.run(image("return {'f': print}"))
    assert report.state == "failed"
    assert "The result['f'] can't be recorded" in report.error
