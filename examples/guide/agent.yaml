name: desk
program: desk.py:main
tools: [desk.py:read_ticket, desk.py:get_order, desk.py:refund, desk.py:send_mail]
grants:
  - {op: tool, target: [read_ticket, get_order, refund, send_mail]}
