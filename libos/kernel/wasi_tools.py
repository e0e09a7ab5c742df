"""WASI modules as tools: JSON arguments on stdin, and the result on stdout."""

import json
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.documents import Document, read_text
from libos.errors import BadInput, InvalidCall, ToolError
from libos.kernel import arguments
from libos.kernel.call import current
from libos.kernel.tools import HostTool, tool

if TYPE_CHECKING:
    from libos.sandbox.python import Result


def result_of(run: "Result") -> Any:
    """Its output as JSON, or as text if it is not JSON."""
    if run.error:
        raise ToolError(f"{run.error}\n{run.stderr[-limits.CODE_ERROR_CHARS :]}".rstrip())
    try:
        return json.loads(run.stdout)  # which keeps an integer of any size exact
    except (ValueError, RecursionError):
        return run.stdout


class WasiTool(HostTool):
    """An image's NAME.wasm. A NAME.json beside it can give its `description` and `schema`."""

    def __init__(self, path: Path) -> None:
        from libos.sandbox import modules

        if not path.is_file():
            raise BadInput(f"there is no file {path}")
        with path.open("rb") as file:
            self._module = file.read(limits.MODULE_BYTES + 1)
        if why := modules.problem(self._module):
            raise BadInput(f"{path.name} {why}")
        self._about = _about(path.with_suffix(".json"))
        self._digest = sha256(self._module).hexdigest()
        super().__init__(tool(effect="read", name=path.stem)(self._run))

    def check(self, args: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        arguments.check_json(args, "The arguments")
        arguments.check(self.name, self._about["schema"], args)
        return args, args

    def _run(self, /, **args: Any) -> Any:
        from libos.sandbox.python import Guest

        call: Any = current.get()
        call.extras["registered"] = self._digest
        world = {"seed": bytes.fromhex(call.step.nonce), "now_ms": call.step.time}
        guest = Guest(self._module, lambda *_: None, language="wasm", entry=args, **world)
        call.abort = guest.stop
        return result_of(guest.run())

    def describe(self) -> dict[str, Any]:
        about = self._about
        return {
            "name": self.name,
            "description": about["description"],
            "parameters": about["schema"],
        }


def _about(path: Path) -> dict[str, Any]:
    usual = {"description": "", "schema": {"type": "object"}}
    given = Document(read_text(path), path.name).data if path.exists() else {}
    if not isinstance(given, dict) or given.keys() - usual.keys():
        raise BadInput(f"{path.name} can have only a `description` and a `schema`")
    try:
        arguments.check_schema((usual | given)["schema"])
    except InvalidCall as error:
        raise BadInput(f"{path.name}: {error}") from None
    return usual | given | {"description": str(given.get("description", ""))}
