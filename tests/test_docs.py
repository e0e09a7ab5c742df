"""The examples of the general pages run as they are written, and every link leads somewhere."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from libos.documents import Document
from libos.kernel import images
from libos.kernel.state import State
from tests.needs import needs_bubblewrap
from tests.stores import another

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.M)


def shell(script, folder):
    """Stops at the first command that fails."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch:  # for what a page makes with `mktemp`
        ran = subprocess.run(
            ["bash", "-ec", script],
            cwd=folder,
            env={"TMPDIR": scratch, **os.environ, "PATH": path},
            input="",
            capture_output=True,
            text=True,
        )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


@pytest.mark.slow
def test_the_quick_start_for_one_who_has_run_the_starter_agent_before(tmp_path):
    shell("agentctl init shop && cd shop && agentctl run agent.yaml", tmp_path)
    printed = shell("".join(blocks("docs/quickstart.md", "sh")), tmp_path)
    assert "Refunded 20 for order A-17" in printed
    assert "Refunded 250 for order A-17" in printed


@pytest.mark.slow
@needs_bubblewrap
def test_the_commands_of_the_readme_and_of_workspaces(tmp_path):
    assert "+draft" in shell(blocks("README.md", "sh")[1], tmp_path)
    script = f"export LIBOS_HOME=$LIBOS_HOME.2 LIBOS_DATABASE_URL='{another('2')}'\n"
    script += blocks("docs/workspaces.md", "sh")[0]
    assert shell(script, tmp_path).count("+draft") == 2
    assert not [*tmp_path.rglob("notes.txt")]


@pytest.mark.parametrize("page", ["README.md", "docs/quickstart.md", "docs/reference.md"])
def test_the_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.yaml").write_text("default: permit")
    assert blocks(page, "python")
    for example in blocks(page, "python"):
        exec(example, {"__name__": __name__})


def test_the_reference_has_every_key_of_an_image_and_kind_of_record():
    images.parse(Document(blocks("docs/reference.md", "yaml")[0], "example"))
    for page, names in (
        ("reference", images.Image._fields),
        ("architecture", State.TRANSITIONS),
    ):
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / file if file else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
