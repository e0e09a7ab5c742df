"""The guide and the page on testing, as they are written."""

import re
import shutil

import pytest

from tests.cli.shell import data
from tests.test_docs import ROOT, blocks, shell

pytestmark = pytest.mark.slow


def test_the_guide_ends_with_the_injection_denied(tmp_path):
    page, example = "docs/guide-policy.md", ROOT / "examples/guide"
    shutil.copytree(example, tmp_path / "examples/guide")
    policy, case = blocks(page, "yaml")
    assert policy == (example / "policy.yaml").read_text()
    assert case in (example / "policy.test.yaml").read_text()

    printed = shell("echo =====\n".join(blocks(page, "sh")), tmp_path).split("=====\n")
    _, _, learned, tested, shadowed, explained, enforced, checked, widened = printed
    assert "le: 80" in learned and "No verdict would change." in learned
    assert "Call it with {amount: 100}." in tested and "No verdict would change." in tested
    assert "Wrote to eve@evil.test." in shadowed and "[shadow: deny]" in shadowed
    assert re.search(r"\n\(default\) +permit +deny +1 +1 +\w+@4\n", shadowed)
    assert shadowed.count("permit  deny") == 2  # there, and in the replay
    assert "policy.yaml:8: permit replies" in explained
    assert enforced.startswith("Stopped.") and enforced.endswith("Wrote to ann@example.com.\n")
    assert "3 passed, 0 failed. They cover 100% of the rules." in checked
    assert "refund" in widened and widened.endswith("This needs a review.\n")


def test_the_page_on_testing(tmp_path):
    page = "docs/testing.md"
    for name, text in zip(("policy.yaml", "policy.test.yaml"), blocks(page, "yaml"), strict=True):
        (tmp_path / name).write_text(text)
    assert data("policy", "test", tmp_path / "policy.yaml")["coverage"] == 100
    assert shell(blocks(page, "sh")[0], tmp_path).startswith("defer (hold)\n")
