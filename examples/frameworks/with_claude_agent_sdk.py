"""A Claude agent whose large payments wait for you. Set ANTHROPIC_API_KEY, and run this."""

import asyncio
from pathlib import Path

from claude_agent_sdk import ClaudeAgentOptions, create_sdk_mcp_server, query, tool

import libos
from libos.adapters.claude import govern
from libos.adapters.core import conversation

POLICY = Path(__file__).with_name("policy.yaml")


@tool("pay", "Pay an account.", {"to": str, "amount": int})
async def pay(args):
    return {"content": [{"type": "text", "text": f"Paid {args['amount']} to {args['to']}."}]}


async def main():
    servers = {"bank": create_sdk_mcp_server("bank", tools=[pay])}
    options = ClaudeAgentOptions(tools=[], mcp_servers=servers, allowed_tools=["mcp__bank"])
    options = govern(options, POLICY)
    while True:
        with conversation("payments"):
            *_, end = [each async for each in query(prompt="Pay acct7 500.", options=options)]
        if end.terminal_reason != "hook_stopped":
            return print(end.result)
        with libos.Kernel() as kernel:
            input(f"{kernel.approvals()[-1].advice} Then press Enter.\n")


asyncio.run(main())
