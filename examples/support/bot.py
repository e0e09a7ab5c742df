"""A support bot on several web workers, whose large refunds wait for a manager.

    pip install '.[langchain,server]' langchain-openai langgraph-checkpoint-sqlite
    export OPENAI_API_KEY=...
    uvicorn bot:app --app-dir examples/support --workers 3

    curl localhost:8000/chat/ann -d 'Refund order ann/17, all 250 of it.'   # 202: it waits
    agentctl approvals
    agentctl approve ID                                                     # as the manager
    curl localhost:8000/chat/ann                                            # 200: the answer

Its conversations and refunds are files in the current folder. The customer is taken from the URL,
where a real shop would take it from a login.
"""

import os
from contextlib import asynccontextmanager
from pathlib import Path

from langchain.agents import create_agent
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import libos
from libos.adapters.langchain import govern

POLICY = Path(__file__).with_name("policy.yaml")
PROMPT = "You help a shop's customers with their orders. Look an order up before you refund it."


@libos.tool(effect="read")
def look_up(order: str) -> dict:
    """Find an order, such as ann/17."""
    return {"order": order, "item": "kettle", "total": 250}


def refund(order: str, amount: int) -> str:
    """Give money back for an order."""
    with open("refunds.txt", "a") as ledger:
        print(repr(order), amount, file=ledger)
    return f"Refunded {amount} for {order}."


@asynccontextmanager
async def lifespan(_):
    async with AsyncSqliteSaver.from_conn_string("conversations.sqlite") as saver:
        model = os.environ.get("MODEL", "openai:gpt-4o")
        agent = create_agent(model, [look_up, refund], system_prompt=PROMPT, checkpointer=saver)
        yield {"agent": govern(agent, POLICY, name="support", context=lambda id: {"customer": id})}


async def chat(request):
    """POST says something. GET goes on with a turn that had to wait, or gives its answer again."""
    agent, thread = request.state.agent, {"thread_id": request.path_params["customer"]}
    config, given = {"configurable": thread}, None
    if request.method == "POST":
        given = {"messages": [("user", (await request.body()).decode(errors="replace"))]}
    elif not (await agent.aget_state(config)).values:
        return reply("Say something first.", 404)
    try:
        state = await agent.ainvoke(given, config)
    except libos.Deferred:
        return reply("Your refund comes first. Check on it, then send this again.", 409)
    if "__interrupt__" in state:
        return reply("A manager has to approve this refund. Please check back.", 202)
    return reply(state["messages"][-1].text)


def reply(text, status=200):
    return JSONResponse({"reply": text, "worker": os.getpid()}, status)


app = Starlette(
    routes=[Route("/chat/{customer}", chat, methods=["GET", "POST"])], lifespan=lifespan
)
