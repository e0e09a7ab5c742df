"""The part of a process's interface with which it extends itself."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from libos.kernel.family import Family, Specs

if TYPE_CHECKING:
    from libos.kernel.process import Process


class Extensions(Family):
    async def register_tool(
        self,
        name: str,
        source: str | bytes,
        *,
        schema: Mapping[str, Any] | None = None,
        tests: Sequence[Mapping[str, Any]] = (),
        language: str | None = None,
        description: str = "",
        grants: Specs | None = None,
    ) -> str:
        """Run the tests, then make `call(name)` run this source. Returns the tool's digest.

        Text is Python unless `language` is "javascript", and bytes are a WASI module.
        """
        from libos.kernel.primitives.register import RegisterTool

        args = {
            "kind": "tool",
            "language": language or ("wasm" if isinstance(source, bytes) else "python"),
            "source": source,
            "schema": {"type": "object"} if schema is None else schema,
            "tests": tests,
            "description": description,
            "grants": grants,
        }
        return cast(str, await self._make(RegisterTool(cast("Process", self), name, args)))

    async def register_image(self, name: str, image: Mapping[str, Any]) -> str:
        """Make `spawn(name)` start this `model:` or `command:` image. Returns its digest."""
        from libos.kernel.primitives.register import RegisterImage

        args = {"kind": "image", "image": image}
        return cast(str, await self._make(RegisterImage(self.run, name, args)))

    async def read_skill(self, name: str, path: str = "SKILL.md") -> str:
        from libos.kernel.skills import ReadSkill

        return cast(str, await self._make(ReadSkill(self.run, name, {"path": path})))

    async def list_skill(self, name: str) -> list[str]:
        """The paths of a skill's files."""
        from libos.kernel.skills import ReadSkill

        return cast(list[str], await self._make(ReadSkill(self.run, name, {})))
