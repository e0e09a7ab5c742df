# The fetch MCP server: https pages only, short URLs, and at most 60 a minute.
#
# The gateway also judges the URL as `net`, so the baseline keeps out private addresses. Under
# `default: deny`, permit `net` for your hosts. The server follows redirects unseen.
labels:
  untrusted: [{op: tool, target: fetch}]

rules:
  - {id: mcp-fetch-pages, effect: permit, op: tool, target: fetch}

  - id: mcp-fetch-https
    effect: deny
    op: tool
    target: fetch
    unless: {args: {url: {url: "https://*"}}}
    reason: Use an https URL on the usual port.

  - id: mcp-fetch-long
    effect: defer
    op: tool
    target: fetch
    args: {url: {regex: ".{300}"}}
    reason: A URL this long can carry data out.

  - id: mcp-fetch-rate
    effect: deny
    op: tool
    target: fetch
    over: {max: 60, per: 1m, scope: tree}
