"""Finding what is wrong with a policy."""

import inspect
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import libos
from libos.cli.commands import FAILED, FINE, command
from libos.cli.output import emit
from libos.cli.parameters import flag, option
from libos.cli.policy.group import File, policy
from libos.console.phrases import some

if TYPE_CHECKING:
    from libos.kernel.tools import HostTool
    from libos.policy.tools.signatures import Tools

Images = Annotated[
    list[str] | None,
    option("FILE", "An image whose tools it is for. Imports them.", "--image"),
]
Lists = Annotated[
    list[str] | None,
    option("FILE", "An MCP tools/list or an OpenAI list of tools.", "--tools"),
]
System = Annotated[bool, flag("Read it as a system policy.")]


@command(policy)
def check(
    file: File,
    images: Images = None,
    lists: Lists = None,
    system: System = False,
    strict: Annotated[bool, flag("Exit 1 on a warning too.")] = False,
) -> int:
    """List every problem in a policy, with its line."""
    from libos.policy.tools import lints

    loaded = libos.Policy.load(file, system=system)
    if system:
        from libos.kernel import signatures

        signatures.verifiers(loaded.reader.signers)
    problems = lints.check(loaded, tools_of(images, lists))
    errors, count = sum(each.level == "error" for each in problems), len(loaded.rules)
    ok = not (errors or (strict and problems))
    summary = f"{file} is valid: {some(count, 'rule')}, and the default is {loaded.default}."
    if problems:
        warnings = some(len(problems) - errors, "warning")
        summary = f"{file} loads, with {some(errors, 'error')} and {warnings}."
    answer = {"ok": ok, "rules": count, "default": loaded.default, "digest": loaded.digest}
    emit(
        {**answer, "problems": [each._asdict() for each in problems]},
        "\n".join([*map(str, problems), summary]),
    )
    return FINE if ok else FAILED


@command(policy)
def schema() -> None:
    """Print the JSON Schema of policy files, for an editor."""
    from libos.policy.tools.schema import schema

    emit(made := schema(), json.dumps(made, indent=2))


def tools_of(images: list[str] | None, lists: list[str] | None) -> "Tools":
    from libos.policy.tools.signatures import Signature, Tools, read_tools

    found, complete = [each for file in lists or () for each in read_tools(Path(file))], True
    for file in images or ():
        from libos.kernel.images import Loaded

        loaded = Loaded.read(file)
        for name, tool in loaded.tools.items():
            found.append(Signature(name, _described(tool), _returned(tool)))
        makes_more = any("register" in grant["op"] for grant in loaded.image.grants or ())
        complete &= not makes_more and bool(lists or not loaded.servers)
    return Tools(found, complete)


def _described(tool: "HostTool") -> Any:
    from pydantic import PydanticUserError

    with suppress(PydanticUserError):  # a type that JSON Schema can't describe
        return tool.describe()["parameters"]
    return True


def _returned(tool: "HostTool") -> Any:
    from pydantic import PydanticUserError, TypeAdapter

    hint = tool.signature.return_annotation
    with suppress(PydanticUserError):
        if hint is not inspect.Signature.empty:
            return TypeAdapter(hint).json_schema(mode="serialization")
    return True
