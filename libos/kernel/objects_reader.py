"""What an operator reads of Object Memory. With a `pid`, it is what that process or fork sees."""

from collections.abc import Callable
from typing import Any, TypeVar

from libos.audit.values import freeze
from libos.errors import BadInput
from libos.kernel import index, objects
from libos.kernel.inspector import Inspector
from libos.memory.objects import Objects, Page, Version

T = TypeVar("T")


class ObjectsReader(Inspector):
    def memory_get(
        self, key: str, version: int | None = None, *, pid: str | None = None
    ) -> Version | None:
        return self._look(pid, key, True, lambda it, name: it.read(name, version), version=version)

    def memory_history(
        self, key: str, *, pid: str | None = None, after: str | None = None, limit: int = 100
    ) -> Page:
        def look(seen: Objects, name: str) -> Page:
            return seen.history(name, after, limit)

        return self._look(pid, key, True, look, after=after, limit=limit)

    def memory_list(
        self,
        prefix: str = "",
        *,
        pid: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> Page:
        """With no `pid`, a prefix may span namespaces."""

        def look(seen: Objects, name: str) -> Page:
            return seen.listing(name, _shown(name), after, limit)

        return self._look(pid, prefix, False, look, after=after, limit=limit)

    def memory_search(
        self,
        query: str,
        prefix: str = "",
        *,
        pid: str | None = None,
        after: str | None = None,
        limit: int = 20,
    ) -> Page:
        def look(seen: Objects, name: str) -> Page:
            return seen.search(query, name, _shown(name), after, limit)

        return self._look(pid, prefix, False, look, query=query, after=after, limit=limit)

    def _look(
        self, pid: str | None, key: str, whole: bool, look: Callable[[Objects, str], T], **args: Any
    ) -> T:
        freeze([key, args], "The request")
        objects.check_arguments({name: it for name, it in args.items() if it is not None})
        journal = self._existing()

        def job(_: None) -> T:
            state = None if pid is None else journal.state(index.find_pid(journal.store, pid))
            spans = state is None and not whole and "/" not in key
            name = key if spans else objects.name_of(state, key, whole)
            try:
                return look(objects.seen_by(journal, state), name)
            except ValueError as error:
                raise BadInput(str(error)) from None

        return journal.read(job)


def _shown(prefix: str) -> Callable[[str], bool]:
    return lambda name: name.startswith("/") == prefix.startswith("/")
