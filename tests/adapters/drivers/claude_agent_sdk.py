"""`query`, with the real Claude Code and tools in an in-process MCP server."""

import os

from tests.adapters.claude import program

PAUSES = False
TYPED = False


def load():
    import claude_agent_sdk  # noqa: F401

    import libos.adapters.claude  # noqa: F401


def script(steps):
    """A run that starts again asks the model again, and is given the same."""

    def reply(request):
        step = steps[sum(it["role"] == "assistant" for it in request.body["messages"])]
        if isinstance(step, str):
            return step
        return type(step)(calls=[(f"mcp__bank__{name}", args) for name, args in step.calls])

    return [reply] * 40


def served(function):
    from claude_agent_sdk import tool

    async def handler(args):
        return {"content": [{"type": "text", "text": function(**args)}]}

    schema = {name: kind for name, kind in function.__annotations__.items() if name != "return"}
    return tool(function.__name__, function.__doc__, schema)(handler)


async def run(job):
    from claude_agent_sdk import ClaudeAgentOptions, create_sdk_mcp_server, query

    from libos.adapters.claude import govern
    from libos.adapters.core import conversation

    env = program.environment(job.folder)
    os.environ.clear()
    os.environ.update(env)
    bank = create_sdk_mcp_server("bank", tools=[*map(served, job.tools)])
    options = ClaudeAgentOptions(
        model=program.MODEL,
        cwd=job.folder,
        tools=[],
        mcp_servers={"bank": bank},
        allowed_tools=["mcp__bank"],
    )
    options = govern(options, job.policy, effects={"bank/balance": "read"})
    with conversation(job.conversation):
        *_, result = [message async for message in query(prompt=job.prompt, options=options)]
    return None if result.terminal_reason == "hook_stopped" else result.result
