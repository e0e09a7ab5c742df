name: assistant
program: agents.py:assistant
tools: [agents.py:send_mail]
policy: lax.yaml
grants:
  - {op: tool, target: send_mail}
  - {op: fs.read, target: "**"}
