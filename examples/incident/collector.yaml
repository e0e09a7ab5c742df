name: collector
program: agents.py:collector
tools: [agents.py:download]
policy: lax.yaml
grants:
  - {op: tool, target: download}
  - {op: fs.write, target: "inbox/**"}
