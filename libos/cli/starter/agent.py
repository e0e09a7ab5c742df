"""The agent. Each call on `proc` is judged and recorded, so a run can be resumed and replayed."""

import libos

# Make an amount 250 and run it again: the policy then asks you first.
CLAIMS = {"A-17": 20, "B-42": 5000}


async def main(proc: libos.Process, goal: str) -> str:
    lines = []
    for order, amount in CLAIMS.items():
        try:
            lines.append(await proc.call("refund", order=order, amount=amount))
        except libos.Denied as denied:
            lines.append(f"Did not refund order {order}. {denied.reason}")
    return "\n".join(lines)
