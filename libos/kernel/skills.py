"""Agent Skills: folders with a SKILL.md, whose files are read when they are asked for."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from libos import limits
from libos.capabilities.action import Action
from libos.documents import Document, Problem, read_text, unknown
from libos.errors import BadInput, Denied, InvalidCall
from libos.kernel import labels
from libos.kernel.call import Call
from libos.kernel.failures import printable
from libos.kernel.state import State
from libos.policy.policy import Policy
from libos.policy.situation import Situation

_NAME = re.compile(r"(?=.{1,64}$)[^\W_]+(-[^\W_]+)*")
_HEAD = re.compile(r"---[ \t]*\r?\n.*?^(?=---[ \t]*\r?$)", re.S | re.M)


class Skill(NamedTuple):
    folder: Path
    description: str


def setting_problems(key: str, value: Any) -> Iterator[Problem]:
    if not isinstance(value, list | tuple):
        yield (), "must be a list of folders, such as [skills]"
        return
    for at, folder in enumerate(value):
        if not isinstance(folder, str) or not folder.strip() or "\0" in folder:
            yield (at,), "must be the path of a folder, as text"


def discover(folders: Iterable[str], strict: bool = True) -> dict[str, Skill]:
    """Each folder is a skill, or holds some. Unless `strict`, one that is broken is left out."""
    skills: dict[str, Skill] = {}
    for listed in map(Path, map(os.path.abspath, folders)):
        own = listed / "SKILL.md"
        files = [own] if own.is_file() else sorted(listed.glob("*/SKILL.md"))
        if strict and not files:
            raise BadInput(f"There is no SKILL.md in {listed} or in a folder just below it.")
        if len(skills) + len(files) > limits.SKILLS:
            raise BadInput(f"{listed} makes more than {limits.SKILLS} skills. List fewer.")
        for file in files:
            try:
                skill = Skill(file.parent.resolve(), _description(file))
            except BadInput:
                if strict:
                    raise
                continue
            if skills.setdefault(file.parent.name, skill) != skill:
                raise BadInput(f"Two skills are named {file.parent.name}. Rename one.")
    return skills


def _description(file: Path) -> str:
    if not file.resolve().is_relative_to(file.parent.resolve()):
        raise BadInput(f"{file} is a link out of its folder. Link the whole folder instead.")
    if not (head := _HEAD.match(_text(file))):
        raise BadInput(f"{file}:1: must start with a `name` and a `description` between --- lines.")
    document = Document(head[0], str(file))
    data = document.data if isinstance(document.data, dict) else {}
    name, description = str(data.get("name")), data.get("description")
    if name != file.parent.name or name != name.lower() or not _NAME.fullmatch(name):
        why = "must be its folder's name: up to 64 small letters, digits and single hyphens"
        raise document.error([(("name",), why)])
    if not (
        isinstance(description, str)
        and 0 < len(description.strip()) <= limits.SKILL_DESCRIPTION_CHARS
    ):
        why = f"must be text of 1 to {limits.SKILL_DESCRIPTION_CHARS} characters"
        raise document.error([(("description",), why)])
    return description.strip()


def _text(file: Path) -> str:
    if file.stat().st_size > limits.SKILL_FILE_BYTES:
        raise BadInput(f"{file.name} is larger than {limits.SKILL_FILE_BYTES:,} bytes. Split it.")
    return read_text(file)


def available(call: Call) -> dict[str, Skill]:
    skills = discover(call.run.spec["settings"].get("skills", ()), strict=False)
    skills = {
        name: it for name, it in skills.items() if not _ruled_out(call, it.folder / "SKILL.md")
    }
    labels.of_host_files(call, (it.folder / "SKILL.md" for it in skills.values()))
    return skills


def _ruled_out(call: Call, file: Path) -> bool:
    """A skill needs no permit, but a rule against reading a file of the workspace holds."""
    run = call.run
    if not (run.workspace and file.is_relative_to(run.workspace)):
        return False
    action = Action("fs.read", str(file.relative_to(run.workspace)), {"do": "read"})
    context, worst = run.spec["context"], Situation(run.origin.actor, assume=True)
    verdict, rules, _ = run.policy.decide(action, context, now=call.step.time, situation=worst)
    return verdict != "permit" and bool(rules)


class ReadSkill(Call):
    """The operator listed the folder, so this needs no grant. Without a `path`, it lists files."""

    op = "skill"
    judged = False

    def actions(self, state: State) -> list[Action]:
        if not isinstance(path := self.args.get("path", ""), str) or "\0" in path:
            raise InvalidCall("path must be text.")
        return super().actions(state)

    def perform(self) -> str | list[str]:
        skills = available(self)
        if self.target not in skills:
            raise InvalidCall(unknown("skill", self.target, skills))
        folder, path = skills[self.target].folder, self.args.get("path")
        if path is None:
            names = self._list(folder)
            labels.of_host_files(self, (folder / name for name in names))
            return names
        if not (file := self._reach(folder, folder / path)):
            raise Denied(f"{path!r:.200} is no file of the skill {self.target}.")
        labels.of_host_files(self, [file])
        return _text(file)

    def _reach(self, folder: Path, path: Path) -> Path | None:
        """With links resolved: a plain file inside the folder that is neither hidden nor secret."""
        real = Path(os.path.realpath(path))
        if not (real.is_relative_to(folder) and real.is_file()):
            return None
        inside = real.relative_to(folder)
        barred = (
            any(part.startswith(".") for part in inside.parts)
            or any(map(real.is_relative_to, self.run.protected.private))
            or Policy.permissive().decide(Action("fs.read", str(inside))).verdict != "permit"
        )
        return None if barred or _ruled_out(self, real) else real

    def _list(self, folder: Path) -> list[str]:
        found: list[str] = []
        for above, below, names in os.walk(folder):
            below[:] = sorted(name for name in below if not name.startswith("."))
            for path in (Path(above, name) for name in sorted(names)):
                if self._reach(folder, path):
                    found.append(printable(str(path.relative_to(folder))))
                if len(found) == limits.SKILL_LISTED_FILES:
                    return found
        return found
