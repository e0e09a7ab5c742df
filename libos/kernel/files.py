"""`proc.fs`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from libos.kernel.primitives.fs import FileRead, FileWrite, PathLike

if TYPE_CHECKING:
    from libos.kernel.process import Process


class Files:
    """The process's branch of its workspace. The user's folder changes only on `apply`."""

    def __init__(self, process: "Process") -> None:
        self._make, self._run = process._make, process.run

    async def read(self, path: PathLike) -> str:
        data = await self.read_bytes(path)
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            error.reason = f"{os.fspath(path)} is not UTF-8 text; use read_bytes"
            raise

    async def read_bytes(self, path: PathLike) -> bytes:
        return cast(bytes, await self._make(FileRead(self._run, "read", path)))

    async def search(self, pattern: str, path: PathLike = ".") -> Sequence[dict[str, Any]]:
        """Each line that matches a regular expression, as `path`, `line` and `text`."""
        call = FileRead(self._run, "search", path, pattern=pattern)
        return cast(Sequence[dict[str, Any]], await self._make(call))

    async def write(self, path: PathLike, data: str | bytes) -> None:
        await self._make(FileWrite(self._run, "write", path, data=data))

    async def edit(self, path: PathLike, old: str, new: str) -> None:
        """Replace text that the file holds exactly once."""
        await self._make(FileWrite(self._run, "edit", path, old=old, new=new))

    async def delete(self, path: PathLike) -> None:
        await self._make(FileWrite(self._run, "delete", path))

    async def move(self, source: PathLike, destination: PathLike) -> None:
        await self._make(FileWrite(self._run, "move", source, destination=os.fspath(destination)))

    async def list(self, path: PathLike = ".") -> list[str]:
        """The names in a folder, but for those that can't be read. Folders end in `/`."""
        names: list[str] = await self._make(FileRead(self._run, "list", path))
        return names
