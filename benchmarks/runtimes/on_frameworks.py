"""Each framework with and without its adapter, around a model that answers at once.

A function here gives `run(governed)`, which makes one turn. Between one request to the model and
the next lies one tool call.
"""

import json
import logging
import os
import time
from types import SimpleNamespace

turn = SimpleNamespace()
"""The turn that is running: how many `calls` it makes, their results' `padding`, what it has
`paid`, and the `times` of its calls. It calls `between` as it asks the model. With a `proc`, the
framework's tool makes the payment as a bare call of that process.
"""


def order():
    """The id and arguments of the model's next call, or None when it is time to answer."""
    turn.times.append(time.perf_counter() - turn.began)
    turn.between()
    n, turn.began = len(turn.times), time.perf_counter()
    return (f"call_{n}", {"to": f"acct{n}", "amount": n}) if n <= turn.calls else None


def payment(to: str, amount: int) -> str:
    turn.paid.append(amount)
    return f"Paid {amount} to {to}.{turn.padding}"


async def payment_async(to: str, amount: int) -> str:
    return payment(to, amount)


def pay(to: str, amount: int) -> str:
    """Pay an account.

    Args:
        to: The account.
        amount: How much.
    """
    return turn.proc.call_sync("pay", to=to, amount=amount) if turn.proc else payment(to, amount)


async def pay_async(to: str, amount: int) -> str:
    """Pay an account."""
    return await turn.proc.call("pay", to=to, amount=amount) if turn.proc else payment(to, amount)


payment.__name__ = payment_async.__name__ = pay_async.__name__ = "pay"


def langchain(kernel):
    from langchain.agents import create_agent
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    from libos.adapters.langchain import govern

    class Model(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    def reply():
        calls = [{"name": "pay", "id": it[0], "args": it[1]}] if (it := order()) else []
        return AIMessage("Done.", tool_calls=calls)

    plain = create_agent(Model(messages=iter(reply, None)), [pay])
    agents = plain, govern(plain, kernel)
    return lambda governed: agents[governed].invoke({"messages": [("user", "Pay.")]})


def openai_agents(kernel):
    import agents
    from openai.types import responses

    from libos.adapters.openai_agents import governed_runner

    class Model(agents.Model):
        stream_response = None

        async def get_response(self, *_, **__):
            if it := order():
                item = responses.ResponseFunctionToolCall(
                    type="function_call", name="pay", call_id=it[0], arguments=json.dumps(it[1])
                )
            else:
                text = {"type": "output_text", "text": "Done.", "annotations": []}
                item = responses.ResponseOutputMessage(
                    id="m", type="message", role="assistant", status="completed", content=[text]
                )
            return agents.ModelResponse([item], agents.Usage(), None)

    agent = agents.Agent("payer", model=Model(), tools=[agents.function_tool(pay_async)])
    runners = agents.Runner, governed_runner(kernel)

    async def run(governed):
        await runners[governed].run(agent, "Pay.", max_turns=turn.calls + 1)

    return run


def pydantic_ai(kernel):
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart, UsageLimits
    from pydantic_ai.models.function import FunctionModel

    from libos.adapters.pydantic_ai import govern

    async def reply(*_):
        part = ToolCallPart("pay", it[1], it[0]) if (it := order()) else TextPart("Done.")
        return ModelResponse([part])

    model = FunctionModel(reply)
    agents = [Agent(model, tools=[pay_async]) for _ in range(2)]
    govern(agents[1], kernel)

    async def run(governed):
        await agents[governed].run("Pay.", usage_limits=UsageLimits(request_limit=None))

    return run


def autogen(kernel):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_core import FunctionCall
    from autogen_core.models import CreateResult, RequestUsage
    from autogen_ext.models.replay import ReplayChatCompletionClient

    from libos.adapters.autogen import govern

    class Model(ReplayChatCompletionClient):
        async def create(self, *_, **__):
            calls = (it := order()) and [FunctionCall(it[0], json.dumps(it[1]), "pay")]
            usage = RequestUsage(0, 0)
            return CreateResult(
                finish_reason="stop", content=calls or "Done.", usage=usage, cached=False
            )

    model = Model([])
    model.model_info["function_calling"] = True

    async def run(governed):
        agent = AssistantAgent(
            "payer", model, tools=[pay_async], max_tool_iterations=turn.calls + 1
        )
        await (govern(agent, kernel) if governed else agent).run(task="Pay.")

    return run


def agent_framework(kernel):
    import agent_framework as it

    from libos.adapters.agent_framework import govern

    class Model(it.FunctionInvocationLayer, it.BaseChatClient):
        async def _inner_get_response(self, **_):
            call = order()
            said = call and it.Content.from_function_call(call[0], "pay", arguments=call[1])
            return it.ChatResponse(messages=[it.Message("assistant", [said or "Done."])])

    model = Model(function_invocation_configuration={"max_iterations": 1000})
    agents = [it.Agent(model, tools=[pay_async]) for _ in range(2)]
    govern(agents[1], kernel)

    async def run(governed):
        await agents[governed].run("Pay.")

    return run


def smolagents(kernel):
    import smolagents as it

    from libos.adapters.smolagents import govern

    class Model(it.Model):
        def generate(self, *_, **__):
            call = order()
            name, args = ("pay", call[1]) if call else ("final_answer", {"answer": "Done."})
            function = {"name": name, "arguments": args}
            calls = [{"id": call[0] if call else "end", "type": "function", "function": function}]
            return it.ChatMessage("assistant", "", tool_calls=calls)

    def run(governed):
        agent = it.ToolCallingAgent([tool], Model(), max_steps=turn.calls + 1, verbosity_level=-1)
        (govern(agent, kernel) if governed else agent).run("Pay.")

    tool = it.tool(pay)
    return run


def crewai(kernel):
    from crewai import Agent, BaseLLM, Crew, Task
    from crewai.tools import tool

    from libos.adapters.crewai import govern

    logging.getLogger("crewai.llms.base_llm").disabled = True  # it warns of each request's count

    class Model(BaseLLM):
        def supports_function_calling(self):
            return True

        def call(self, *_, **__):
            if not (it := order()):
                return "Done."
            return [{"id": it[0], "function": {"name": "pay", "arguments": json.dumps(it[1])}}]

    def run(governed):
        given = {"llm": Model(model="instant"), "tools": [tool(pay)], "max_iter": turn.calls + 1}
        agent = Agent(role="Payer", goal="Pay", backstory="Careful", **given)
        task = Task(description="Pay.", expected_output="A word", agent=agent)
        crew = Crew(agents=[agent], tasks=[task])
        (govern(crew, kernel) if governed else crew).kickoff()

    return run


def claude(kernel):
    """Its agent is another program, so this is the three hooks that it calls around a tool."""
    from claude_agent_sdk import ClaudeAgentOptions

    from libos.adapters.claude import govern

    [hook] = govern(ClaudeAgentOptions(tools=[]), kernel, record=False).hooks["PreToolUse"][0].hooks

    async def run(governed):
        event = {"session_id": os.urandom(8).hex(), "cwd": ".", "tool_name": "mcp__bank__pay"}
        if governed:
            await hook(event | {"hook_event_name": "UserPromptSubmit", "prompt": "Pay."})
        while it := order():
            event |= {"tool_use_id": it[0], "tool_input": it[1]}
            if governed:
                await hook(event | {"hook_event_name": "PreToolUse"})
            done = event | {"tool_response": await pay_async(**it[1])}
            if governed:
                await hook(done | {"hook_event_name": "PostToolUse"})
                await hook(event | {"hook_event_name": "PostToolBatch", "tool_calls": [done]})
        if governed:
            await hook(event | {"hook_event_name": "Stop"})

    return run


FRAMEWORKS = {
    "LangChain": langchain,
    "OpenAI Agents": openai_agents,
    "Pydantic AI": pydantic_ai,
    "AutoGen": autogen,
    "Microsoft Agent Framework": agent_framework,
    "smolagents": smolagents,
    "CrewAI": crewai,
    "Claude Agent SDK": claude,
}
