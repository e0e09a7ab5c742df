"""Which paths git leaves alone, by the rules in the real folder. A branch can't change them."""

import os
import re
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from libos.memory import disk, gitdata, paths

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

EXCLUDE = ".git/info/exclude"


class Ignores:
    """Reads each folder's rules once, when they are first needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rules: dict[str, list[tuple[int, GitIgnoreSpec]]] = {}

    def covers(self, path: str, is_folder: bool) -> bool:
        """Whether the path, or a folder above it, is ignored. No rule reaches into `.git`."""
        steps = takewhile(lambda step: not gitdata.holds(step), paths.lineage(path))
        return any(self.match(step, is_folder or step != path) for step in steps)

    def match(self, path: str, is_folder: bool) -> bool:
        """Whether the path is `.git` or ignored, given that no folder above it is."""
        if paths.name(path).lower() == ".git":
            return True
        for start, spec in self._rules_in(paths.parent(path)):
            text = os.fsencode(path[start:]).decode(errors="replace")
            verdict = spec.check_file(f"{text}/" if is_folder else text).include
            if verdict is not None:
                return verdict
        return False

    def _rules_in(self, path: str) -> "list[tuple[int, GitIgnoreSpec]]":
        """Strongest first, each with the length of the prefix that it doesn't see."""
        if path not in self._rules:
            prefix = "" if path == "." else f"{path}/"
            texts = [self._read(prefix + ".gitignore")]
            outer = []
            if self._exists(prefix + ".git"):
                # As in git, the outer rules end at a nested repository.
                texts.append(self._read(prefix + EXCLUDE))
            elif path != ".":
                outer = self._rules_in(paths.parent(path))
            self._rules[path] = [(len(prefix), _compile(text)) for text in texts if text] + outer
        return self._rules[path]

    def _exists(self, path: str) -> bool:
        return os.path.lexists(os.path.join(self._folder, path))

    def _read(self, path: str) -> bytes:
        try:
            return disk.content(self._folder, path) if self._exists(path) else b""
        except OSError:
            return b""  # as git does for a link or an unreadable file


@lru_cache(maxsize=256)
def _compile(text: bytes) -> "GitIgnoreSpec":
    import re2
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in re.split(r"\r?\n", text.decode("utf-8-sig", errors="replace")):
        # pathspec takes `a/**` to match `a/` too, which would hide exceptions inside it.
        pattern = f"{line}/*" if line.endswith("/**") else line
        try:
            patterns += GitIgnoreSpec.from_lines([pattern]).patterns
        except (ValueError, re.error, re2.error):
            continue  # in git a malformed pattern matches nothing
    return GitIgnoreSpec(patterns)
