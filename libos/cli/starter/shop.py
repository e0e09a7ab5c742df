"""A tool is a plain function. libos checks its arguments against the type hints."""

import libos


# libos never repeats an "external" call by itself. It may retry a "read" or an "idempotent" one.
@libos.tool(effect="external")
def refund(order: str, amount: int) -> str:
    """Refund part or all of an order."""
    return f"Refunded {amount} for order {order}."  # call your payment provider here
