"""`exec`: any command, as a process of its own, in the sandbox."""

import os
from pathlib import Path
from typing import Annotated, Any

import libos
from libos.cli.arguments import Context, parse_pairs
from libos.cli.commands import FINE, app, command
from libos.cli.output import tell
from libos.cli.parameters import argument, option
from libos.cli.running import Apply, PolicyFile, Wait, Workspace, carry_on

_OPTIONS: dict[Any, str] = {"limits": "limit", "secrets": "secret"}


@command(app, passes_through=True)
def exec(
    words: Annotated[list[str], argument("-- COMMAND", "What to run.")],
    policy: PolicyFile = None,
    workspace: Workspace = None,
    allow_net: Annotated[list[str] | None, option("URL", "What it may reach.")] = None,
    env: Annotated[list[str] | None, option("NAME", "A variable to pass in.")] = None,
    secret: Annotated[
        list[str] | None, option("NAME=HOST", "A variable that only requests to HOST carry.")
    ] = None,
    expose: Annotated[list[str] | None, option("PATH", "A host path to show, read-only.")] = None,
    forward: Annotated[list[int] | None, option("PORT", "A local port to pass in.")] = None,
    timeout: Annotated[str | None, option("TIME", "Such as 10m. There is none otherwise.")] = None,
    limit: Annotated[
        list[str] | None, option("NAME=AMOUNT", "Of memory, processes, disk or output.")
    ] = None,
    image: Annotated[str | None, option("NAME", "Use this OCI image, not bubblewrap.")] = None,
    runtime: Annotated[str | None, option("NAME", "The OCI runtime, such as runsc.")] = None,
    context: Context = None,
    apply: Apply = False,
    wait: Wait = False,
) -> int:
    """Run a command in the sandbox, on a branch of the folder."""
    secrets = _secrets(secret or [])
    sandbox = {"image": image, "runtime": runtime}
    enclosure = {
        "limits": {"time": timeout or "none"} | parse_pairs("--limit", limit),
        "sandbox": {key: value for key, value in sandbox.items() if value is not None},
        "env": env or [],
        "secrets": secrets,
        "expose": expose or [],
        "forward": forward or [],
    }
    _check(words, enclosure, allow_net or [])
    urls = [*(allow_net or ()), *(host for each in secrets.values() for host in each["hosts"])]
    grants = [{"op": ["fs.read", "fs.write"], "target": "**"}]
    grants += [{"op": "net", "target": url} for url in dict.fromkeys(urls)]
    described = {"name": os.path.basename(words[0]) or words[0], "command": words, "grants": grants}
    facts = parse_pairs("--context", context)
    top, here = Path(workspace or ".").resolve(), Path.cwd()
    cwd = str(here.relative_to(top)) if here.is_relative_to(top) else "."
    with libos.Kernel(policy) as kernel:
        pid = kernel.start(described | enclosure, workspace=workspace, context=facts, cwd=cwd)
        tell(f"Started process {pid}.", "bold")
        if workspace is None and (above := _repository_above()):
            tell(f"It can't see the git repository above this folder. Add `--workspace {above}`.")
        status = carry_on(kernel, pid, apply, wait)
        return _own_status(kernel, pid) or status


def _repository_above() -> str | None:
    here = Path.cwd()
    top = next((up for up in (here, *here.parents) if os.path.exists(up / ".git")), here)
    return None if top == here else os.path.relpath(top)


def _secrets(texts: list[str]) -> dict[str, dict[str, list[str]]]:
    secrets: dict[str, dict[str, list[str]]] = {}
    for text in texts:
        name, _, hosts = text.partition("=")
        if not (name and hosts):
            raise libos.BadInput(
                "--secret takes NAME=HOST. The value comes from the variable NAME."
            )
        secrets.setdefault(name, {"hosts": []})["hosts"] += hosts.split(",")
    return secrets


def _check(words: list[str], enclosure: dict[str, Any], urls: list[str]) -> None:
    """Name the option that is wrong, as its user has written no image."""
    from libos.capabilities.grants import Grant
    from libos.kernel.enclosure import problems

    found = [] if words[0].strip() else ["The command is empty."]
    for (key, *where), why in problems(enclosure):
        option = "timeout" if (key, *where) == ("limits", "time") else _OPTIONS.get(key, key)
        found.append(f"--{where[0] if key == 'sandbox' else option}: {why}")
    for url in urls:
        found += [f"--allow-net: {why}" for _, why in Grant.problems({"op": "net", "target": url})]
    if found:
        raise libos.BadInput("\n".join(found))


def _own_status(kernel: "libos.Kernel", pid: str) -> int:
    """The command's, if it ran to an end."""
    if kernel.show(pid).state != "failed":
        return FINE
    result = kernel.log(pid, steps=[1])[0].result
    return int(result["exit_code"]) if isinstance(result, dict) else FINE
