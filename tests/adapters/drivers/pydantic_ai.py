"""Chat completions, with the history and a paused run's requests in files."""


def load():
    import pydantic_ai.models.openai  # noqa: F401

    import libos.adapters.pydantic_ai  # noqa: F401


def run(job):
    from pydantic import TypeAdapter
    from pydantic_ai import Agent, DeferredToolRequests, ModelMessagesTypeAdapter

    from libos.adapters.pydantic_ai import govern

    agent = Agent("openai-chat:gpt-4o", tools=job.tools, output_type=[str, DeferredToolRequests])
    agent = govern(agent, job.policy)
    saved, paused = job.folder / "history", job.folder / "paused"
    history = ModelMessagesTypeAdapter.validate_json(saved.read_bytes()) if saved.exists() else []
    requests, given = TypeAdapter(DeferredToolRequests), {"user_prompt": job.prompt}
    if job.resume and paused.exists():
        results = requests.validate_json(paused.read_bytes()).build_results(approve_all=True)
        given = {"deferred_tool_results": results}
    result = agent.run_sync(**given, message_history=history, conversation_id=job.conversation)
    saved.write_bytes(result.all_messages_json())
    if isinstance(result.output, DeferredToolRequests):
        paused.write_bytes(requests.dump_json(result.output))
        return None
    return result.output
