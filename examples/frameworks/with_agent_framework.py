"""An Agent Framework agent whose large payments wait for you. Set OPENAI_API_KEY, and run this."""

import asyncio
from pathlib import Path

from agent_framework import Agent, Message
from agent_framework.openai import OpenAIChatClient

from libos.adapters.agent_framework import govern

POLICY = Path(__file__).with_name("policy.yaml")


def pay(to: str, amount: int) -> str:
    """Pay an account."""
    return f"Paid {amount} to {to}."


async def main():
    agent = govern(Agent(OpenAIChatClient(model="gpt-4o"), tools=[pay]), POLICY)
    session = agent.create_session()
    response = await agent.run("Pay acct7 500.", session=session)
    while requests := response.user_input_requests:
        input(f"{requests[0].additional_properties['reason']} Then press Enter.\n")
        again = [request.to_function_approval_response(True) for request in requests]
        response = await agent.run(Message("user", again), session=session)
    print(response.text)


asyncio.run(main())
