"""An AutoGen agent whose large payments wait for you. Set OPENAI_API_KEY, and run this."""

import asyncio
from pathlib import Path

from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.openai import OpenAIChatCompletionClient

import libos
from libos.adapters.autogen import govern

POLICY = Path(__file__).with_name("policy.yaml")


def pay(to: str, amount: int) -> str:
    """Pay an account."""
    return f"Paid {amount} to {to}."


async def main():
    model = OpenAIChatCompletionClient(model="gpt-4o")
    agent = govern(AssistantAgent("payer", model, tools=[pay], max_tool_iterations=5), POLICY)
    while True:
        try:
            print((await agent.run(task="Pay acct7 500.")).messages[-1].content)
            break
        except libos.Deferred as deferred:
            input(f"{deferred} Then press Enter.\n")
    await model.close()


asyncio.run(main())
