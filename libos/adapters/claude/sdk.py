"""The Claude Agent SDK: options with Claude Code's hooks as callbacks, and a relay."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from libos import limits
from libos.adapters import core
from libos.adapters.claude import confinement, stand_ins
from libos.adapters.claude.calls import EVENTS, GRANTS
from libos.adapters.claude.files import Site
from libos.adapters.claude.gate import Gate, Terms
from libos.adapters.claude.sandbox import offered, sandbox_tools
from libos.documents import unknown
from libos.errors import BadInput
from libos.kernel.history import EXTERNAL, IDEMPOTENT, READ

if TYPE_CHECKING:
    from claude_agent_sdk import ClaudeAgentOptions

__all__ = ["govern", "sandbox_tools"]

_COMMANDS = re.compile("Bash|Monitor|default")  # among `tools`


def govern(
    options: "ClaudeAgentOptions",
    policy: Any = None,
    *,
    effects: Mapping[str, str] | None = None,
    record: bool = True,
    **more: Any,
) -> "ClaudeAgentOptions":
    """A copy of the options, each of whose sessions is one of libos's. See `Sessions`.

    `effects` has those of MCP tools, by `server/tool`. Any other is external.
    Without `record`, Claude Code's model calls don't pass the gate.
    """
    from claude_agent_sdk import ClaudeAgentOptions, HookMatcher

    from libos.adapters.claude.models import Models

    if not isinstance(options, ClaudeAgentOptions):
        raise BadInput(f"govern() takes ClaudeAgentOptions, not {options!r:.80}.")
    if "bare" in options.extra_args:
        raise core.ungateable("a run with --bare", "it skips hooks")
    if "workspace" in more and options.tools != []:
        raise BadInput("Claude's own tools act on the real folder. A workspace needs tools=[].")
    if "workspace" not in more and not all(it.endswith("__run_python") for it in offered(options)):
        raise BadInput("Every sandboxed tool but run_python needs a workspace. Give govern() one.")
    for effect in {*(effects or {}).values()} - {READ, IDEMPOTENT, EXTERNAL}:
        raise BadInput(unknown("effect", effect, (READ, IDEMPOTENT, EXTERNAL)))
    env = {**os.environ, **options.env, "CLAUDE_CODE_SESSION_ATTENDED": "0"}
    root = os.path.abspath(more.get("workspace") or options.cwd or ".")
    env["CLAUDE_PROJECT_DIR"] = root  # which is what the process's protected paths are relative to
    site = Site(env, tuple(os.path.join(root, folder) for folder in options.add_dirs))
    sessions = core.Sessions(
        policy, **{"grants": [*GRANTS, {"op": "model"}, {"op": "code"}], **more}
    )
    waits, agents = more.get("on_defer") == "wait", options.agents or ()
    gate: Any = Gate(Terms(sessions, site, effects or {}, offered(options), agents, waits, record))
    hidden = {"LIBOS_DATABASE_URL": ""} if env.get("LIBOS_DATABASE_URL") else {}  # from its shell
    variables = options.env | hidden
    gate.models = Models(env, gate.asking, variables) if record else None
    stand_ins.install()
    ours = HookMatcher(hooks=[gate], timeout=limits.APPROVAL_SECONDS, on_failure="block")
    hooks: Any = {**(options.hooks or {})}
    for name in {*EVENTS, "Stop", "PreCompact"} - {"SessionEnd"}:
        hooks[name] = [*hooks.get(name, ()), ours]
    sandbox: Any = options.sandbox
    if not isinstance(options.tools, list) or any(map(_COMMANDS.match, options.tools)):
        how_off = 'leave Bash out of `tools`, or set sandbox={"enabled": False}'
        confinement.check_prompts(sandbox or {}, "The option `sandbox`")
        added = confinement.additions(sessions.kernel, root, sandbox or {}, how_off)
        sandbox = confinement.with_added(sandbox or {}, added)
    return dataclasses.replace(options, hooks=hooks, env=variables, sandbox=sandbox)
