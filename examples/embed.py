"""libos inside your own Python: a guarded function, a denial and an approval."""

import libos

POLICY = libos.Policy.parse("""
default: permit
rules:
  - {id: big, effect: defer, op: tool, target: pay, args: {amount: {gt: 100}}}
  - {id: closed, effect: deny, op: tool, target: pay, when: "args.to.startsWith('old-')"}
""")


@libos.tool(effect="external")
def pay(to: str, amount: int) -> str:
    return f"Paid {amount} to {to}."


with libos.Kernel(POLICY) as kernel, kernel.attach("invoices", on_defer="raise") as proc:
    guarded_pay = proc.guard(pay)  # hand this to your agent framework in place of `pay`
    print(guarded_pay("acct7", 5))

    try:
        guarded_pay("old-acct", 5)
    except libos.Denied as denied:
        print("Denied:", denied.reason)

    try:
        guarded_pay("acct7", 500)
    except libos.Deferred as deferred:
        request = kernel.approve(deferred.id, by="ann")  # or `agentctl approve ID`, days later
        print("Approved:", request.target, request.args)
        print(guarded_pay("acct7", 500))  # the same call now goes through, once

print(f"See what happened with: agentctl log {proc.pid}")
