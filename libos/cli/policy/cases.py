"""Testing a policy against cases."""

from pathlib import Path
from textwrap import indent
from typing import Annotated

import libos
from libos.cli.commands import FAILED, FINE, command
from libos.cli.output import emit
from libos.cli.parameters import argument, flag, option
from libos.cli.policy.group import File, policy
from libos.cli.rendering import one_line


@command(policy)
def test(
    file: File,
    cases: Annotated[
        list[Path] | None,
        argument("CASES", "For policy.yaml, policy.test.yaml if left out."),
    ] = None,
    coverage: Annotated[float, option("PERCENT", "Fail if fewer of the rules are covered.")] = 0,
    junit: Annotated[Path | None, option("FILE", "Write JUnit's XML.")] = None,
    enforced: Annotated[bool, flag("Count rules in shadow mode as in force.")] = False,
) -> int:
    """Run test cases against a policy, and list the rules that none of them covers."""
    from libos.kernel import policies
    from libos.policy.tools import outcomes
    from libos.policy.tools.cases import Case, read_cases
    from libos.policy.tools.moments import place_of

    if not 0 <= coverage <= 100:
        raise libos.BadInput("--coverage takes a percentage from 0 to 100.")
    loaded = policies.load(file, draft=True)
    loaded = (enforced and loaded.shadow) or loaded
    paths = cases or [Path(file).with_suffix(f".test{Path(file).suffix}")]
    if junit and junit.resolve() in {path.resolve() for path in (*paths, *loaded.files)}:
        raise libos.BadInput(f"--junit would overwrite {junit}. Name a file such as report.xml.")
    read = [case for path in paths for case in read_cases(path, loaded)]
    ran = [outcomes.run(loaded, case) for case in read]
    percent, missed = outcomes.coverage(loaded, ran)
    failed = [(case, failure) for case, failure, _ in ran if failure]
    lines = [f"FAIL {one_line(case.name)}\n{indent(failure, '  ')}" for case, failure in failed]
    lines += [f"{place_of(rule)}: no case covers {rule.id}" for rule in missed]
    lines.append(f"{len(ran) - len(failed)} passed, {len(failed)} failed.")
    lines[-1] += f" They cover {int(percent)}% of the rules."
    low = f"Coverage is below the {coverage:g}% that is required." if percent < coverage else None
    if junit:
        gate = [outcomes.Outcome(Case("coverage", file, 1, 0, []), low, set())] * bool(coverage)
        junit.parent.mkdir(parents=True, exist_ok=True)
        junit.write_bytes(outcomes.junit([*ran, *gate]))
    answer = {
        "ok": not (failed or low),
        "cases": [
            {"name": case.name, "file": case.file, "line": case.line, "failure": failure}
            for case, failure, _ in ran
        ],
        "coverage": percent,
        "uncovered": [rule.id for rule in missed],
    }
    emit(answer, "\n".join([*lines, low or ""]).rstrip())
    return FAILED if failed or low else FINE
