"""Which policy a process runs under."""

import logging
import os
import time
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from libos import limits
from libos.audit.store import Store
from libos.documents import read_text
from libos.errors import BadInput
from libos.kernel import signatures
from libos.policy.policy import Policy

log = logging.getLogger("libos")
Source = Policy | str | os.PathLike[str] | None
SYSTEM = Path("/etc/libos/policy.yaml")
KEPT = 64  # files whose latest version is remembered


class _Key(NamedTuple):
    path: Path
    system: bool = False
    signers: tuple[str, ...] = ()


class _Seen:
    def __init__(self, path: Path) -> None:
        self.files = [path]  # that the latest attempt read, or tried to
        self.version: object = None
        self.valid: Policy | None = None


_seen: dict[_Key, _Seen] = {}
_under = lru_cache(maxsize=32)(Policy.under)


def _watch(key: _Key) -> _Seen:
    if key not in _seen and len(_seen) >= KEPT:
        _seen.pop(next(iter(_seen)), None)
    return _seen.setdefault(key, _Seen(key.path))


def _read(key: _Key, shown: Path | None = None) -> Policy:
    """A file is read afresh, and parsed again only if it, or one that it includes, has changed."""
    seen, path = _watch(key), key.path
    seen.version, seen.files = None, [path, *[signatures.signature_of(path)] * bool(key.signers)]

    def include(name: str) -> str:
        seen.files.append(path.parent / name)
        return read_text(path.parent / name)

    text, policy = read_text(shown or path), seen.valid
    if not (policy and policy.is_still(text, include)):
        name = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
        policy = Policy.assemble(text, name, include, key.system)
        policy.path = path
        signatures.verifiers(policy.reader.signers)
    if key.signers:
        signatures.check(policy, key.signers)
    seen.valid = policy
    return policy


def system_path(before: Policy | None = None) -> Path | None:
    """The machine's own, or else one named in the environment, now or when the process started."""
    named = os.environ.get("LIBOS_SYSTEM_POLICY")
    try:
        SYSTEM.lstat()
    except (FileNotFoundError, NotADirectoryError):
        earlier = before.system.path if before and before.system else None
        return Path(named).absolute() if named else earlier if earlier != SYSTEM else None
    except OSError:
        pass  # reading it says what is wrong
    return SYSTEM


def load(
    source: Policy | str | os.PathLike[str], before: Policy | None = None, draft: bool = False
) -> Policy:
    """Under the system policy, if there is one. A `draft` is only tried, so needs no signature."""
    path = system_path(before)
    system = _read(_Key(path, system=True)) if path else None
    signers = (*system.reader.signers,) if system and not draft else ()
    if not isinstance(source, Policy):
        own = _read(_Key(Path(source).absolute(), False, signers), Path(source))
    elif signers:
        signatures.check(own := source.base, signers)
    else:
        own = source.base
    return _under(own, system) if system else own


def for_start(given: Source, images: Source = None, before: Policy | None = None) -> Policy:
    return load(given or os.environ.get("LIBOS_POLICY") or images or Policy.permissive(), before)


def for_resume(given: Source, store: Store, path: str | None, digest: str) -> Policy:
    """The process keeps its own, so a missing file is an error and never a fall back to permit."""
    store.check_own()
    source, known = given or path, (seen.valid for seen in [*_seen.values()])
    if source and any(policy and policy.digest == digest for policy in known):
        return load(source)  # which spares the reading of a large one
    text = store.blob(digest).decode()
    if source and not Policy.names_system(text):
        return load(source)
    before = _recorded(text, path)
    if source or before.base.digest != Policy.permissive().digest:
        return load(source or before, before)
    return for_start(None, None, before)


def for_waking(store: Store, path: str | None, digest: str) -> Policy:
    """As for a process that had stayed in memory."""
    before = _recorded(store.blob(digest).decode(), path)
    if store.evidence:
        return before
    return in_force(before, at_once=not any(key.path == before.path for key in [*_seen]))


@lru_cache(maxsize=32)
def _recorded(text: str, path: str | None) -> Policy:
    policy = Policy.restore(text)
    policy.path = policy.base.path = Path(path) if path else None
    return policy


def in_force(policy: Policy, at_once: bool = True) -> Policy:
    """What its files say now. While one is missing or invalid, the last valid version holds."""
    system, own = policy.system, policy.base
    if path := system_path(policy) or (system and system.path):
        system = _latest(_Key(path, system=True), at_once) or system
    if own.path:
        signers = (*system.reader.signers,) if system else ()
        own = _latest(_Key(own.path, False, signers), at_once) or own
    if own is policy.base and system is policy.system:
        return policy
    return _under(own, system) if system else own


def _latest(key: _Key, at_once: bool) -> Policy | None:
    """Unless `at_once`, a file is left to settle: half of one can be valid, and lack a deny."""
    seen = _watch(key)
    version = [*map(_stamp, seen.files)]
    ages = (time.time() - stamp[2] / 1e9 for stamp in version if stamp)
    if version == seen.version or (
        not at_once and any(0 <= age < limits.RELOAD_SECONDS / 2 for age in ages)
    ):
        return seen.valid
    try:
        _read(key)
    except (BadInput, OSError) as error:
        log.warning("Keeping the last valid policy. %s", error)
    seen.version = version
    return seen.valid


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_ctime_ns
