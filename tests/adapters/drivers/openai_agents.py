"""The Responses API, with a session in SQLite and a paused run's state in a file."""


def load():
    import openai.resources.responses  # noqa: F401

    import libos.adapters.openai_agents  # noqa: F401


async def run(job):
    from agents import Agent, RunState, SQLiteSession, function_tool

    from libos.adapters.openai_agents import governed_runner

    agent = Agent("payer", model="gpt-4o", tools=[*map(function_tool, job.tools)])
    session, saved = SQLiteSession(job.conversation, job.folder / "history"), job.folder / "paused"
    given = job.prompt
    if job.resume and saved.exists():
        given = await RunState.from_string(agent, saved.read_text())
        for item in given.get_interruptions()[1:]:  # with the SDK's approval or without it
            given.approve(item)
    elif job.resume:  # the session has the part of the turn that was done before the crash
        while (item := await session.pop_item()) and item.get("role") != "user":
            pass
    result = await governed_runner(job.policy).run(agent, given, session=session)
    if result.interruptions:
        saved.write_text(result.to_state().to_string())
    return result.final_output
