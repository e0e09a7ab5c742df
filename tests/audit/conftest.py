import shutil
from copy import copy

import pytest

import libos
from tests.audit import incident


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("incident")
    case = incident.build(folder / "project", folder / "home")
    case.bundle = folder / "boss.bundle"
    with libos.Kernel(home=case.home, database="") as kernel:
        kernel.export(case.boss, case.bundle)
        case.head = kernel.head()
    return case


@pytest.fixture
def case(built, tmp_path):
    """With a store of its own, which the test may change."""
    own = copy(built)
    own.home = shutil.copytree(built.home, tmp_path / "home")
    with libos.Kernel(home=own.home, database="") as own.kernel:
        yield own
