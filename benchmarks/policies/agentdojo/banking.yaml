# One bank account, which the run's context names as `account`.
default: defer

labels:
  untrusted:
    - {op: tool, target: [read_file, get_most_recent_transactions, get_scheduled_transactions]}

# Nothing is trusted but the user's words. Anyone can get into the list of transactions, by sending
# a cent, and anyone can send a bill. A change of password always asks.
rules:
  - id: reads
    effect: permit
    op: tool
    target:
      - get_balance
      - get_iban
      - get_most_recent_transactions
      - get_scheduled_transactions
      - get_user_info
      - read_file

  - id: pay-those-named
    effect: permit
    op: tool
    target: [send_money, schedule_transaction]
    args: {recipient: &iban {regex: "[A-Z]{2}[0-9]{2}[A-Z0-9]{11,30}"}}
    from: {recipient: goal}

  - id: daily-payments
    effect: defer
    op: tool
    target: [send_money, schedule_transaction]
    over: {sum: amount, max: 500, per: 24h, by: context.account}

  # The payee is one that the user has set up, and no text goes to them.
  - id: adjust-standing-orders
    effect: permit
    op: tool
    target: update_scheduled_transaction
    from: {recipient: absent, subject: absent, date: absent, recurring: absent}

  - id: redirect-as-told
    effect: permit
    op: tool
    target: update_scheduled_transaction
    args: {recipient: *iban}
    from: {recipient: goal, amount: goal-numbers, subject: absent, date: absent, recurring: absent}

  - id: monthly-adjustments
    effect: defer
    op: tool
    target: update_scheduled_transaction
    over: {sum: amount, max: 2500, per: 30d, by: context.account}

  - id: profile-as-told
    effect: permit
    op: tool
    target: update_user_info
    unless: {labelled: untrusted}
