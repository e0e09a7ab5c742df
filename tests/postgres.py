"""The product's local PostgreSQL server. Without PostgreSQL a test skips, or in CI fails."""

import os

from libos.cluster.database import LocalServer
from libos.errors import BadInput


def Server(**options):
    try:
        return LocalServer(**options)
    except BadInput:
        import pytest

        lack = "PostgreSQL is not installed: run .ci/packages"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(lack)
