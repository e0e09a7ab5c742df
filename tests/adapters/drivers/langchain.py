"""`create_agent`, blocking, with a checkpointer."""


def load():
    import langchain_openai
    import langgraph.checkpoint.sqlite  # noqa: F401

    import libos.adapters.langchain  # noqa: F401

    langchain_openai.ChatOpenAI(model="gpt-4o", api_key="unused")  # which imports much more


def run(job):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.types import Command

    from libos.adapters.langchain import govern

    config = {"configurable": {"thread_id": job.conversation}}
    with SqliteSaver.from_conn_string(str(job.folder / "checkpoints")) as saver:
        agent = create_agent(ChatOpenAI(model="gpt-4o"), job.tools, checkpointer=saver)
        agent = govern(agent, job.policy)
        given = {"messages": [{"role": "user", "content": job.prompt}]}
        if job.resume:
            given = Command(resume="approve") if agent.get_state(config).interrupts else None
        state = agent.invoke(given, config)
    return None if "__interrupt__" in state else state["messages"][-1].text
