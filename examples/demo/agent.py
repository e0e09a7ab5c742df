"""Surveys a folder with code in the sandbox, announces the headline, and writes a report."""

import itertools
import json
from pathlib import Path

import libos

ANALYSIS = Path(__file__).with_name("analysis.py").read_text(encoding="utf-8")


@libos.tool(effect="external")
def announce(message: str) -> None:
    """Stands in for a message to a team's chat: something that can't be taken back."""
    print(f"*** Announcement: {message!a} ***")


async def main(proc: libos.Process, goal: str) -> str:
    survey = await proc.code(ANALYSIS, timeout=600)
    if not survey.ok:
        raise RuntimeError(survey.error)
    headline, report = json.loads(survey.stdout)

    try:
        await proc.fs.read(".env")
    except libos.Denied as denied:
        report += f"\n## Settings\n\n`.env` was not read. {denied.reason}\n"

    try:
        await proc.call("announce", message=headline)
    except libos.Denied as denied:
        report += f"\nThis survey was not announced: {denied.reason}\n"
    await proc.checkpoint("announced")

    taken = await proc.fs.list()
    names = (f"survey{number or ''}.md" for number in itertools.count())
    name = next(name for name in names if name not in taken and f"{name}/" not in taken)
    await proc.fs.write(name, report)
    return f"{headline} The report is {name}."
