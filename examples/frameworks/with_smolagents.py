"""A sandboxed CodeAgent whose large payments wait for you. Set OPENAI_API_KEY, and run this."""

from pathlib import Path

from smolagents import CodeAgent, OpenAIModel, tool

import libos
from libos.adapters.smolagents import govern

POLICY = Path(__file__).with_name("policy.yaml")


@tool
def pay(to: str, amount: int) -> str:
    """Pay an account.

    Args:
        to: The account.
        amount: How much.
    """
    return f"Paid {amount} to {to}."


agent = govern(CodeAgent([pay], OpenAIModel("gpt-4o")), POLICY)

while True:
    try:
        print(agent.run("Pay acct7 500."))
        break
    except libos.Deferred as deferred:
        input(f"{deferred} Then press Enter.\n")
