"""One module per job. Its `run(folder)` gets an empty folder on disk and yields rows."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path


def run_apart(name, parent):
    """In an interpreter of its own, so that no job inherits another's heap or threads."""
    with (
        tempfile.TemporaryDirectory(prefix="libos-bench-", dir=parent) as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_rows, name, Path(folder)).result()


def _rows(name, folder):
    return list(import_module(f"{__name__}.{name}").run(folder))
