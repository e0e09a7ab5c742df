"""A Pydantic AI agent whose large payments wait for you. Set OPENAI_API_KEY, and run this."""

from pathlib import Path

from pydantic_ai import Agent, DeferredToolRequests

from libos.adapters.pydantic_ai import govern

POLICY = Path(__file__).with_name("policy.yaml")


def pay(to: str, amount: int) -> str:
    """Pay an account."""
    return f"Paid {amount} to {to}."


agent = govern(Agent("openai:gpt-4o", tools=[pay], output_type=[str, DeferredToolRequests]), POLICY)

result = agent.run_sync("Pay acct7 500.", conversation_id="invoice-42")
while isinstance(requests := result.output, DeferredToolRequests):
    input(f"{requests.metadata[requests.approvals[0].tool_call_id]['reason']} Then press Enter.\n")
    again = requests.build_results(approve_all=True)  # which only sends them to the gate again
    result = agent.run_sync(message_history=result.all_messages(), deferred_tool_results=again)
print(result.output)
