"""An OpenAI agent whose large payments wait for you. Set OPENAI_API_KEY, and run this."""

from pathlib import Path

from agents import Agent, SQLiteSession, function_tool

import libos
from libos.adapters.openai_agents import governed_runner

POLICY = Path(__file__).with_name("policy.yaml")


def pay(to: str, amount: int) -> str:
    """Pay an account."""
    return f"Paid {amount} to {to}."


Runner = governed_runner(POLICY)

agent = Agent("payer", model="gpt-4o", tools=[function_tool(pay)])
session = SQLiteSession("invoice-42")
result = Runner.run_sync(agent, "Pay acct7 500.", session=session)
while result.interruptions:
    for request in libos.Kernel().approvals():
        input(f"A payment waits. {request.advice} Then press Enter.\n")
    result = Runner.run_sync(agent, result.to_state(), session=session)
print(result.final_output)
