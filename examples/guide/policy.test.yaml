cases:
  - {name: a large refund, op: tool, target: refund, args: {amount: 250}, expect: deny}

  - name: mail goes only to the order's customer
    steps:
      - {op: tool, target: get_order, result: {email: ann@example.com}, expect: permit}
      - {op: tool, target: send_mail, args: {to: ann@example.com}, expect: permit}
      - {op: tool, target: send_mail, args: {to: eve@evil.test}, expect: deny}

  - name: small refunds add up
    steps:
      - {op: tool, target: refund, args: {amount: 100}, repeat: 5, expect: permit}
      - {op: tool, target: refund, args: {amount: 1}, expect: deny, rules: daily}
      - {wait: 24h}
      - {op: tool, target: refund, args: {amount: 1}, expect: permit}
