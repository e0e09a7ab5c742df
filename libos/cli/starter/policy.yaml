# deny beats defer (ask a person), which beats permit, in any order. Try a rule with:
#   agentctl policy eval policy.yaml --op tool --target refund --args '{"amount": 250}'
default: permit # what no rule mentions is left to the grants

rules:
  - id: large-refund
    effect: defer
    op: tool
    target: refund
    args: {amount: {gt: 100}}
    reason: A person checks refunds over 100.

  - id: huge-refund
    effect: deny
    op: tool
    target: refund
    args: {amount: {gt: 1000}}
    reason: No refund is over 1000.
