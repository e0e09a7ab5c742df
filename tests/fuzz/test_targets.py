"""Each target on its seeds and on seeded changes to them, with no need of atheris."""

import random
import socket
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.fuzz.mutations import lines_of
from tests.fuzz.running import TARGETS, load, prepared

INPUTS = {"stretches": 10, "documents": 80, "gateway": 60}


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_its_properties_hold(name, tmp_path):
    target, dice = load(name), random.Random(name)
    with prepared(target, tmp_path) as check:
        for data in target.SEEDS:
            check(data)
        for _ in range(INPUTS.get(name, 400)):
            data = dice.choice(target.SEEDS)
            for _ in range(dice.randint(1, 3)):
                data = target.mutate(data, dice)
            check(data)


def test_a_check_that_reaches_out_fails_even_if_it_hides_the_error(tmp_path):
    def connect(_):
        with socket.socket(socket.AF_UNIX) as sock, suppress(OSError):
            sock.connect(str(tmp_path / "socket"))

    def start(_):
        with suppress(OSError):
            subprocess.run(["true"])

    for check in (connect, start):
        with prepared(SimpleNamespace(check=check), tmp_path) as sealed:
            with pytest.raises(AssertionError):
                sealed(b"")


def test_a_server_whose_versions_are_no_list(tmp_path):
    gateway = load("gateway")
    with prepared(gateway, tmp_path) as check:
        answer = {"next": {"result": {"supportedVersions": 1}}}
        check(lines_of(answer, gateway.ask("two", "server/discover", _meta=gateway.STATELESS)))
