import textwrap

import pytest
import yaml

import libos
from tests.scripted_model import FORMATS, ScriptedModel

HEADER = """\
import asyncio, pathlib, libos

def note(line):
    with open(pathlib.Path(__file__).with_name("effects"), "a") as file:
        print(line, file=file)
"""


class Agent:
    """A `model:` image in a folder of its own, whose host tools `note` what they do."""

    def __init__(self, folder, format, model):
        self.folder, self.format, self.model = folder, format, model
        self.workspace = folder / "workspace"
        self.workspace.mkdir()

    def run(self, *script, grants=None, host="", tools=(), rules=(), goal="Do it.", **image):
        self.model.script += script
        (self.folder / "host.py").write_text(HEADER + textwrap.dedent(host))
        policy = {"default": "permit", "rules": list(rules)}
        (self.folder / "policy.yaml").write_text(yaml.safe_dump(policy))
        if "program" not in image:
            image |= {"model": f"{self.format}:scripted", "instructions": "Be useful."}
        image |= {"name": "agent", "policy": "policy.yaml"}
        image |= {"tools": [f"host.py:{name}" for name in tools]}
        image |= {} if grants is None else {"grants": grants}
        (self.folder / "agent.yaml").write_text(yaml.safe_dump(image))
        with libos.Kernel() as kernel:
            report = kernel.run(self.folder / "agent.yaml", goal, workspace=self.workspace)
        self.pid = report.pid
        return report

    def resume(self, *script):
        self.model.script += script
        with libos.Kernel() as kernel:
            return kernel.resume(self.pid)

    def steps(self, op):
        with libos.Kernel() as kernel:
            return [step for step in kernel.log(self.pid) if step.op == op]

    def effects(self):
        path = self.folder / "effects"
        return path.read_text().splitlines() if path.exists() else []

    def replays(self):
        """Raises if the replay diverges, and is true if it touched neither model nor tools."""
        before = len(self.model.requests), self.effects()
        with libos.Kernel() as kernel:
            kernel.replay(self.pid)
        return before == (len(self.model.requests), self.effects())


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture(params=FORMATS)
def agent(request, tmp_path, model):
    return Agent(tmp_path, request.param, model)
