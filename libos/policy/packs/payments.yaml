# Payments: a person approves large ones and new payees, and splitting one doesn't get round that.
#
# For tools with these names and a numeric `amount`, in whole units of one currency. For other
# names, limits or cents, start from a copy: agentctl policy packs payments > payments.yaml
rules:
  - id: payments-amount
    effect: deny
    op: tool
    target: &tools [pay, refund, transfer, send_money, send_payment, create_payment, create_refund]
    unless: {args: {amount: {gt: 0, le: 10000}}}
    reason: An amount is a number above 0, and at most 10,000.

  - id: payments-large
    effect: defer
    op: tool
    target: *tools
    args: {amount: {gt: 100}}
    expires: 1h
    remember: false
    reason: A person approves a payment over 100.

  - id: payments-split
    effect: defer
    op: tool
    target: *tools
    args: {amount: {le: 100}}
    over: {sum: amount, max: 250, per: 24h, scope: tree}
    expires: 1h
    reason: These small payments add up to a large one.

  - id: payments-daily
    effect: deny
    op: tool
    target: *tools
    over: {sum: amount, max: 25000, per: 24h}
    reason: The day's limit for all agents is used up.

  - id: payments-payee
    effect: defer
    op: tool
    target: [pay, transfer, send_money, send_payment, create_payment]
    unless:
      when: >-
        ['to', 'payee', 'recipient', 'destination', 'iban'].exists(name,
        name in args && args[name] != null)
      from:
        to: &named [goal, absent]
        payee: *named
        recipient: *named
        destination: *named
        iban: *named
    expires: 1h
    reason: The user didn't name this payee.
