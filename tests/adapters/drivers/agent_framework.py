"""An `Agent` whose session and open requests are saved after each run."""

import json


def load():
    import openai.resources.chat  # noqa: F401

    import libos.adapters.agent_framework  # noqa: F401


async def run(job):
    from agent_framework import Agent, AgentSession, Content, Message
    from agent_framework.openai import OpenAIChatCompletionClient

    from libos.adapters.agent_framework import govern

    agent = govern(Agent(OpenAIChatCompletionClient(model="gpt-4o"), tools=job.tools), job.policy)
    session, requests = AgentSession(session_id=job.conversation), []
    if (saved := job.folder / "session.json").exists():
        state, requests = json.loads(saved.read_text())
        session = AgentSession.from_dict(state)
    answers = [Content.from_dict(it).to_function_approval_response(True) for it in requests]
    response = await agent.run(Message("user", answers) if answers else job.prompt, session=session)
    requests = [request.to_dict() for request in response.user_input_requests]
    saved.write_text(json.dumps([session.to_dict(), requests]))
    return None if requests else response.text
