"""Which policy a process runs under."""

import logging
import os
import time
from functools import lru_cache
from pathlib import Path

from libos import limits
from libos.audit.store import Store
from libos.documents import read_text
from libos.errors import BadInput
from libos.policy.policy import Policy

log = logging.getLogger("libos")
Source = Policy | str | os.PathLike[str] | None
_seen: dict[Path, tuple[object, Policy | None]] = {}  # each file's version, and its last valid one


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
    path = Path(source).absolute()
    policy = _parsed(read_text(Path(source)), path)
    _seen[path] = None, policy
    return policy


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


def in_force(policy: Policy, at_once: bool = True) -> Policy:
    """What its file says now. While that is missing or invalid, the last valid version holds.

    Unless `at_once`, a file is left to settle: half of one can be valid, and lack a deny.
    """
    if policy.path is None:
        return policy
    version, valid = _seen.get(policy.path, (None, None))
    now: object = "missing"
    try:
        stat = policy.path.stat()
        now = stat.st_ino, stat.st_size, stat.st_ctime_ns
        if not at_once and 0 <= time.time() - stat.st_ctime < limits.RELOAD_SECONDS / 2:
            return policy
        valid = valid if now == version else load(policy.path)
    except (BadInput, OSError) as error:
        if now != version:
            log.warning("Keeping the last valid policy. %s", error)
    _seen[policy.path] = now, valid
    return valid or policy


def for_waking(store: Store, path: str | None, digest: str) -> Policy:
    """As for a process that had stayed in memory."""
    if path is None:
        return _recorded(store.blob(digest).decode())
    known = _seen.get(Path(path), (None, None))[1]
    return in_force(known or _parsed(store.blob(digest).decode(), Path(path)), at_once=not known)


_recorded = lru_cache(maxsize=32)(Policy.parse)
