"""One module per job. Its `run(folder)` gets an empty folder on disk and yields rows."""

import ast
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path


def find_jobs():
    """The first line of each one's docstring, by name. Importing them would need every peer."""
    jobs = {}
    for path in sorted(Path(__file__).parent.glob("*.py")):
        module = ast.parse(path.read_bytes())
        if any(isinstance(it, ast.FunctionDef) and it.name == "run" for it in module.body):
            jobs[path.stem] = ast.get_docstring(module).splitlines()[0]
    return jobs


def run_apart(name, parent):
    """In an interpreter of its own, so that no job inherits another's heap or threads."""
    with (
        tempfile.TemporaryDirectory(prefix="libos-bench-", dir=parent) as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_rows, name, Path(folder)).result()


def _rows(name, folder):
    return list(import_module(f"{__name__}.{name}").run(folder))
