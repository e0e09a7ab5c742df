"""A framework's page and example, run as they are written. Each asks once, and pays once."""

import json
import runpy
from pathlib import Path

import libos
from tests.scripted_model import Say
from tests.test_docs import ROOT, blocks

PAYMENT = [Say(calls=[("pay", {"to": "acct7", "amount": 500})]), "Done."]


def follow(name, model, folder, monkeypatch, capsys, script=PAYMENT):
    def answer(prompt):
        [request] = kernel.approvals()
        assert f"agentctl approve {request.id}" in prompt
        kernel.approve(request.id)

    monkeypatch.chdir(folder)
    monkeypatch.setattr("builtins.input", answer)
    Path("policy.yaml").write_text(blocks("docs/adapters.md", "yaml")[0])
    example = str(ROOT / f"examples/frameworks/with_{name.replace('-', '_')}.py")
    page = folder / "page.py"
    page.write_text(*blocks(f"docs/frameworks/{name}.md", "python"))
    with libos.Kernel() as kernel:
        for path in (str(page), example):
            model.script += script
            runpy.run_path(path)
            assert capsys.readouterr().out.endswith("Done.\n")
            assert "Paid 500 to acct7." in json.dumps(model.requests[-1].body)
        assert len(model.requests) == 2 * len(script)
