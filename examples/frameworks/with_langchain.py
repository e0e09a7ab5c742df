"""A LangChain agent whose large payments wait for you. Set OPENAI_API_KEY, and run this."""

from pathlib import Path

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from libos.adapters.langchain import govern

POLICY = Path(__file__).with_name("policy.yaml")


def pay(to: str, amount: int) -> str:
    """Pay an account."""
    return f"Paid {amount} to {to}."


agent = govern(create_agent("openai:gpt-4o", [pay], checkpointer=InMemorySaver()), POLICY)

thread = {"configurable": {"thread_id": "invoice-42"}}
state = agent.invoke({"messages": [("user", "Pay acct7 500.")]}, thread)
while "__interrupt__" in state:
    input(f"{state['__interrupt__'][0].value['reason']} Then press Enter.\n")
    state = agent.invoke(None, thread)
print(state["messages"][-1].text)
