"""What a request or a step does to files, as diffs. No live file is read."""

from pathlib import Path
from typing import Any

from libos import limits
from libos.kernel.approvals import Request
from libos.kernel.history import INTERNAL, Step
from libos.kernel.journal import Journal
from libos.kernel.recorded import Recorded
from libos.kernel.state import State
from libos.memory import changes, compare
from libos.memory.hunks import hunks
from libos.memory.trees import Trees


def of_request(journal: Journal, state: State, step: Step, request: Request) -> list[str]:
    """Only for a write that libos itself makes, as another's arguments can mean anything."""
    if step.op != "fs.write" or step.effect != INTERNAL or not state.tree:
        return []
    args = request.args
    if args.get("do") == "commit" and args["step"] in state.asides:
        aside = state.records.leaf(state.asides[args["step"]])
        return between(journal, state.spec["workspace"], aside["before"], aside["aside"], None)
    if args.get("do") == "merge" and (child := journal.state(args["child"])).tree:
        before = state.merged.get(child.pid, child.trees[0][1])
        after = Recorded(state, step).notes["bound"]["state"]  # what an approval would cover
        return between(journal, state.spec["workspace"], before, after, None)
    return _one_file(journal, state.tree, request.target, args)


def between(journal: Journal, folder: str, before: str, after: str, most: int | None) -> list[str]:
    found = changes.diff(journal.store, Path(folder), before, after)
    shown = sorted(found, key=lambda it: it.git or it.ignored)[: most or limits.CONSOLE_FILES]
    more = f"{len(found) - len(shown):,} more files change.\n`agentctl diff --all` shows them."
    return [changes.patch(journal.store, it) for it in shown] + [more] * (len(found) > len(shown))


def _one_file(journal: Journal, tree: str, path: str, args: dict[str, Any]) -> list[str]:
    trees = Trees(journal.store)
    entry = compare.own(trees, trees.root(tree).files, path)
    if entry and (entry.live or entry.kind != "file" or entry.size > limits.PATCH_BYTES):
        return []
    old = _text(journal.store.blob(entry.digest.hex()) if entry else "")
    if args.get("do") == "edit" and old.count(args["old"]) == 1:
        new = old.replace(args["old"], args["new"])
    elif "data" in args or args.get("do") == "delete":
        new = _text(args.get("data") or "")
    else:
        return []
    if len(new) > limits.PATCH_BYTES or "\0" in old + new:
        return []
    name = path if path.isprintable() else ascii(path)
    gone = args.get("do") == "delete"
    names = f"a/{name}" if entry else "/dev/null", "/dev/null" if gone else f"b/{name}"
    lines = hunks(old, new)
    return ["\n".join([f"--- {names[0]}", f"+++ {names[1]}", *lines])] if lines else []


def _text(data: str | bytes) -> str:
    return data if isinstance(data, str) else data.decode(errors="surrogateescape")
