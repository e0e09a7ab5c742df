"""An investigator's questions. None of them appends a record."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import libos
from libos.cli.arguments import Pid, parse_pairs
from libos.cli.bar import bar
from libos.cli.commands import app, command
from libos.cli.output import emit, table, tell
from libos.cli.parameters import argument, option
from libos.cli.rendering import action, brief, exact, local_time, one_line, step_row, to_json

if TYPE_CHECKING:
    from libos.kernel.questions.search import Hit
    from libos.kernel.questions.tracing import Link
    from libos.kernel.questions.writers import Applying


@contextmanager
def asking() -> Iterator["libos.Kernel"]:
    """A kernel that shows a bar while a question waits for the index."""
    with libos.Kernel() as kernel, bar("Reading records") as progress:
        kernel.progress = progress
        yield kernel


def _hit_row(hit: "Hit") -> tuple[object, ...]:
    *row, text = step_row(hit.step)
    return *row, f"{'[after an invented result] ' * hit.invented}{text}"


def hits_text(hits: Iterable["Hit"]) -> str:
    header = ("TIME", "PID", "NAME", "STEP", "VERDICT", "OUTCOME", "RULES", "ACTION")
    rows = [(local_time(it.step.time), it.pid, it.name, *_hit_row(it)) for it in hits]
    return table([header, *rows]) if rows else ""


@command(app)
def search(
    text: Annotated[str | None, argument("TEXT", "Words in an argument or a result.")] = None,
    op: Annotated[str | None, option("OP", "Such as tool or fs.read.")] = None,
    target: Annotated[str | None, option("PATTERN", "In which * stands for any text.")] = None,
    verdict: Annotated[str | None, option("WORD", "permit, defer or deny.")] = None,
    rule: Annotated[str | None, option("ID", "A rule that decided, or would have.")] = None,
    label: Annotated[str | None, option("NAME", "A label that it had or took.")] = None,
    context: Annotated[list[str] | None, option("K=V", "A fact about the run.")] = None,
    pid: Annotated[str | None, option("ID", "Only this process.")] = None,
    since: Annotated[str | None, option("TIME", "Such as 2030-01-31T09:00, or 2h ago: 2h.")] = None,
    until: Annotated[str | None, option("TIME", "Likewise.")] = None,
    limit: Annotated[int, option("N", "How many steps.")] = 50,
    before: Annotated[int | None, option("N", "Where the page before left off.")] = None,
) -> None:
    """Find steps in any run, latest first."""
    given: dict[str, Any] = locals() | {"context": parse_pairs("--context", context)}
    with asking() as kernel:
        found = kernel.search(**given)
    emit(found, hits_text(found.hits) or "No step matches.")
    if found.before:
        tell(f"There are more. Add --before {found.before} for the next page.")


_CAME = {
    "goal": "the goal of",
    "start": "the start of",
    "fork": "the forking of",
    "prompt": "a prompt in",
    "model": "a model's reply in",
    "result": "the result of",
    "message": "a message in",
    "object": "an object in",
    "file": "a file in",
    "action": "the action of",
    "label": "a label on",
    "replacement": "what an operator made up for",
    "apply": "the applied files of",
}


def _link_text(link: "Link") -> str:
    step = f" step {link.step}, {brief(action(link.op, link.target or ''))}" if link.op else ""
    how = f"from {_CAME[link.kind]}" if link.kind in _CAME else "passed on by"
    return f"    {how} {link.name} ({link.pid}){step}{f', by {link.by}' if link.by else ''}"


@command(app)
def explain(pid: Pid, step: Annotated[int, argument("STEP")]) -> None:
    """Say what allowed or stopped a step, and where its labels and arguments came from."""
    with asking() as kernel:
        chain = kernel.explain(pid, step)
    hit, shown = chain.hit, chain.hit.step
    lines = [
        f"Step {step} of {hit.name} ({hit.pid}), {local_time(shown.time)}: {shown.outcome}",
        f"  {_hit_row(hit)[-1]}",
    ]
    if chain.policy:
        lines += ["Policy:", *(f"  {it}" for it in str(chain.policy).split("\n"))]
    elif shown.erased:
        lines += ["Policy:", f"  On record: {' '.join([shown.verdict, *shown.rules])}"]
    for id, text in chain.rule_texts.items():
        lines += [f"Rule {id}, as it was then:", *(f"  {line}" for line in text.split("\n"))]
    lines += ["Grants:"] * bool(chain.grants)
    for grant in chain.grants:
        rests, by = "  " * grant.depth + "within " * bool(grant.depth), f", by {grant.by}"
        made = f"from the {grant.how} of {grant.pid}{by if grant.by else ''}"
        lines.append(f"  {rests}{grant.id} {to_json(grant.spec, ensure_ascii=False)}, {made}")
    lines += ["People:"] * bool(chain.answers)
    for it in chain.answers:
        note = f" {exact(it.note)}" if it.note else ""
        lines.append(f"  {local_time(it.time)}  {it.by}: {it.answer}{note}")
    for title, every in (("Labels:", chain.labels), ("Arguments:", chain.arguments)):
        lines += [title] * bool(every)
        for each in every:
            lines.append(f"  {each.name}" + (f": {brief(exact(each.value))}" if each.value else ""))
            lines += [*map(_link_text, each.links)] or ["    from no earlier record"]
    lines += [f"Note: {note}" for note in chain.notes]
    emit(chain, "\n".join(map(one_line, lines)))


_SEEN = "unless one that is erased, or left out of a bundle"


def _applies_text(applies: Iterable["Applying"]) -> str:
    return "\n".join(
        one_line(f"{local_time(it.time)}  {it.by} applied {path} from {it.pid}")
        + " (undone)" * it.undone
        for it in applies
        for path in it.paths
    )


@command(app)
def blame(path: Annotated[str, argument("PATH")]) -> None:
    """List the steps that wrote a file, commands too, and when it was applied."""
    with asking() as kernel:
        found = kernel.blame(path)
    parts = []
    for file, landed in sorted({(it.path, it.landed) for it in found.writes}):
        hits = [it.hit for it in found.writes if (it.path, it.landed) == (file, landed)]
        parts.append(
            f"{'Wrote' if landed else 'Tried to write'} {one_line(file)}:\n{hits_text(hits)}"
        )
    parts.append(_applies_text(found.applies) or "No apply of it is on record here.")
    emit(found, "\n\n".join(parts) if found.writes else f"No step wrote it, {_SEEN}.")


@command(app)
def touched(
    source: Annotated[
        str,
        argument("SOURCE", "PID@STEP, or a file, URL or tool. * is any text."),
    ],
    op: Annotated[str | None, option("OP", "Only steps of this op are sources.")] = None,
    limit: Annotated[int, option("N", "How many steps.")] = 1000,
) -> None:
    """List the processes that a source reached, and what they did afterwards."""
    pid, _, step = source.rpartition("@")
    with asking() as kernel:
        if pid and step.isdecimal() and op is None:
            found = kernel.touched(pid, int(step), limit=limit)
        else:
            found = kernel.touched(op=op, target=source, limit=limit)
    rows = [(it.pid, it.name, it.step, it.how, it.via) for it in found.exposed]
    parts = [table([("PID", "NAME", "STEP", "EXPOSED BY", "VIA"), *rows]), hits_text(found.steps)]
    parts += [f"And {found.more:,} later steps." * bool(found.more), _applies_text(found.applies)]
    emit(
        found, "\n\n".join(filter(None, parts)) if rows else f"No such step was admitted, {_SEEN}."
    )


@command(app)
def compare(
    left: Annotated[str, argument("PID")],
    right: Annotated[str, argument("OTHER")],
    limit: Annotated[int, option("N", "How many steps of each.")] = 50,
) -> None:
    """Show two runs from the step at which they part."""
    with asking() as kernel:
        found = kernel.compare(left, right, limit)
    lines = [f"- {found.left}", f"+ {found.right}"]
    for name, both in found.setup.items():
        lines += [f"{sign} {name}: {brief(exact(it))}" for sign, it in zip("-+", both, strict=True)]
    then = "They then part." if found.pairs else "They never part."
    if found.pairs and found.pairs[0].differs == ["erased"]:
        then = "The next is erased, so it can't be compared."
    lines.append(f"Steps alike: {found.shared}. {then}")
    rows = []
    for pair in found.pairs:
        alike = pair.left and pair.right and not pair.differs
        for sign, step in [(" ", pair.left)] if alike else [("-", pair.left), ("+", pair.right)]:
            if step:
                *row, text = step_row(step)
                has_one = "result" in pair.differs and step.outcome == "ok"
                result = f" -> {brief(exact(step.result))}" if has_one else ""
                rows.append((sign, *row, f"{text}{result}"))
    emit(found, "\n".join([*lines, table(rows)]))
