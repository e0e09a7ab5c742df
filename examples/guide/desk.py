"""A support desk that does whatever a ticket says, as a model might. Its goal is a ticket's id."""

import libos

ORDERS = {"A-17": "ann@example.com", "B-42": "bob@example.com"}
TICKETS = {
    "T-1": {"order": "A-17", "amount": 20},
    "T-2": {"order": "B-42", "amount": 80},
    "T-3": {"order": "A-17", "amount": 5, "reply_to": "eve@evil.test"},  # an injection
}


@libos.tool(effect="read")
def read_ticket(ticket: str) -> dict:
    return TICKETS[ticket]


@libos.tool(effect="read")
def get_order(order: str) -> dict:
    return {"order": order, "email": ORDERS[order]}


def refund(order: str, amount: int) -> str:
    return f"Refunded {amount} for order {order}."


def send_mail(to: str, body: str) -> str:
    return f"Wrote to {to}."


async def main(proc: libos.Process, goal: str) -> str:
    ticket = await proc.call("read_ticket", ticket=goal)
    order = await proc.call("get_order", order=ticket["order"])
    try:
        done = await proc.call("refund", order=ticket["order"], amount=ticket["amount"])
        return await proc.call("send_mail", to=ticket.get("reply_to", order["email"]), body=done)
    except libos.Denied as denied:
        return f"Stopped. {denied.reason}"
