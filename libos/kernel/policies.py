"""Which policy a process runs under."""

import os
from functools import lru_cache
from pathlib import Path

from libos.audit.store import Store
from libos.documents import read_text
from libos.policy.policy import Policy

Source = Policy | str | os.PathLike[str] | None


@lru_cache(maxsize=32)
def _parsed(text: str, path: Path) -> Policy:
    policy = Policy.parse(
        text, os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
    )
    policy.path = path
    return policy


def load(source: Policy | str | os.PathLike[str]) -> Policy:
    """A file is read afresh, and parsed again only if it has changed."""
    if isinstance(source, Policy):
        return source
    return _parsed(read_text(Path(source)), Path(source).absolute())


def for_start(given: Source, images: Source = None) -> Policy:
    source = given or os.environ.get("LIBOS_POLICY") or images
    return load(source) if source else Policy.permissive()


def for_resume(given: Source, store: Store, path: str | None, digest: str) -> Policy:
    """The process keeps its own, so a missing file is an error and never a fall back to permit."""
    if source := given or path:
        return load(source)
    if digest == Policy.permissive().digest:
        return for_start(None)
    return Policy.parse(store.blob(digest).decode())
