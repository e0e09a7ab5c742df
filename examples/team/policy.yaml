default: permit               # the rest is left to the grants
rules:
  - {id: large, effect: defer, op: tool, target: publish, args: {total: {gt: 10000}}}
