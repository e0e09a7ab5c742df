"""A `ToolCallingAgent`."""

from tests.scripted_model import Say

PAUSES = False


def load():
    import openai.resources.chat  # noqa: F401

    import libos.adapters.smolagents  # noqa: F401


def script(steps):
    return [
        Say(calls=[("final_answer", {"answer": step})]) if isinstance(step, str) else step
        for step in steps
    ]


def run(job, kind="ToolCallingAgent"):
    import smolagents

    from libos.adapters.core import conversation
    from libos.adapters.smolagents import govern

    tools, model = [*map(smolagents.tool, job.tools)], smolagents.OpenAIModel("gpt-4o")
    agent = govern(getattr(smolagents, kind)(tools, model, verbosity_level=-1), job.policy)
    with conversation(job.conversation, job.context):
        return agent.run(job.prompt)
