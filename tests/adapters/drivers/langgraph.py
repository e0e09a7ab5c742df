"""A graph built by hand around `ToolNode`, streamed on an event loop."""


def load():
    import langchain_openai
    import langgraph.checkpoint.sqlite.aio  # noqa: F401

    import libos.adapters.langchain  # noqa: F401

    langchain_openai.ChatOpenAI(model="gpt-4o", api_key="unused")  # which imports much more


async def run(job):
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    from libos.adapters.langchain import govern

    model = ChatOpenAI(model="gpt-4o", streaming=True).bind_tools(job.tools)

    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode(job.tools))
    builder.add_edge(START, "think").add_edge("tools", "think")
    builder.add_conditional_edges("think", tools_condition)
    config = {"configurable": {"thread_id": job.conversation}}
    async with AsyncSqliteSaver.from_conn_string(str(job.folder / "checkpoints")) as saver:
        graph = govern(builder.compile(checkpointer=saver), job.policy)
        given = None if job.resume else {"messages": [("user", job.prompt)]}
        updates = [update async for update in graph.astream(given, config)]
    return None if "__interrupt__" in updates[-1] else updates[-1]["think"]["messages"][0].text
