"""An `AssistantAgent` whose state is saved after each turn."""

import json

PAUSES = False


def load():
    import openai.resources.chat  # noqa: F401

    import libos.adapters.autogen  # noqa: F401


async def run(job):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    from libos.adapters.autogen import govern
    from libos.adapters.core import conversation

    model, saved = OpenAIChatCompletionClient(model="gpt-4o"), job.folder / "state.json"
    agent = govern(
        AssistantAgent("payer", model, tools=job.tools, max_tool_iterations=9), job.policy
    )
    if saved.exists():
        await agent.load_state(json.loads(saved.read_text()))
    with conversation(job.conversation, job.context):
        result = await agent.run(task=job.prompt)
    saved.write_text(json.dumps(await agent.save_state()))
    return result.messages[-1].content
