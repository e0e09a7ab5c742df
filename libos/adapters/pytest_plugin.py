"""The `libos_replay` fixture. Every run of pytest loads this, so it imports the rest late."""

import os
import re
from collections.abc import Generator, Iterator
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from libos.adapters.regression import Regression

_REGRESSION = pytest.StashKey["Regression"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "run the tests that use libos_replay for real, and replace their recordings"
    parser.addoption("--libos-record", action="store_true", help=about)


def _file(node: Any) -> Path:
    name = node.nodeid.partition("::")[2].replace("::", ".")
    plain = re.sub(r"[^a-z0-9_.-]+", "-", name.lower())[:80]
    unique = plain if plain == name else f"{plain}{sha256(name.encode()).hexdigest()[:8]}"
    return Path(node.path.parent / "recordings" / node.path.stem / f"{unique}.yaml")


@pytest.fixture
def libos_replay(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator["Regression"]:
    """Records the test's processes on its first run, and replays them offline from then on."""
    from libos.adapters.regression import Regression
    from libos.errors import BadInput

    file, asked = _file(request.node), request.config.getoption("--libos-record")
    if not (asked or file.exists()) and os.environ.get("CI", "").lower() not in ("", "0", "false"):
        advice = "Run `pytest --libos-record` on your own machine, and commit that file."
        pytest.fail(f"There is no recording at {file}, and CI makes none. {advice}", pytrace=False)
    regression = Regression(file, tmp_path_factory.mktemp("libos"), file.exists() and not asked)
    with pytest.MonkeyPatch.context() as patches:
        try:
            regression.begin(patches.setattr)
        except BadInput as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        request.node.stash[_REGRESSION] = regression
        yield regression
        regression.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A divergence is the failure to show, whatever a framework or the test has made of it."""
    if (regression := item.stash.get(_REGRESSION, None)) is None:
        return (yield)
    try:
        yield
    except Exception:
        if not regression.divergence:
            raise
    if problem := regression.end():
        advice = f"If the change is meant, run `pytest --libos-record` to replace {regression.file}"
        pytest.fail(f"{problem}\n{advice}", pytrace=False)
    if not regression.replaying:
        item.user_properties.append(("libos recorded", str(regression.file)))
    return None


def pytest_terminal_summary(terminalreporter: Any) -> None:
    for report in terminalreporter.stats.get("passed", ()):
        if file := dict(getattr(report, "user_properties", ())).get("libos recorded"):
            terminalreporter.write_line(f"libos ran the test for real, and recorded {file}")
