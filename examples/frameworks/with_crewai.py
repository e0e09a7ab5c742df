"""A crew whose large payments wait for you. Set OPENAI_API_KEY, and run this."""

import os
from pathlib import Path

os.environ.setdefault("CREWAI_DISABLE_TELEMETRY", "true")
os.environ.setdefault("CREWAI_TRACING_ENABLED", "false")
os.environ.setdefault("CREWAI_DISABLE_VERSION_CHECK", "true")

from crewai import Agent, Crew, Task
from crewai.tools import tool

import libos
from libos.adapters.crewai import govern

POLICY = Path(__file__).with_name("policy.yaml")


@tool
def pay(to: str, amount: int) -> str:
    """Pay an account."""
    return f"Paid {amount} to {to}."


payer = Agent(role="Payer", goal="Pay bills", backstory="Careful", llm="gpt-4o", tools=[pay])
task = Task(description="{request}", expected_output="What was paid", agent=payer)
crew = govern(Crew(agents=[payer], tasks=[task]), POLICY)

while True:
    try:
        print(crew.kickoff({"request": "Pay acct7 500."}))
        break
    except libos.Deferred as deferred:
        input(f"{deferred} Then press Enter.\n")
