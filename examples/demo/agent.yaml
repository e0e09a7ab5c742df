name: surveyor
program: agent.py:main
tools: [agent.py:announce]
policy: policy.yaml
grants:
  - {op: fs.read, target: "**"}
  - {op: fs.write, target: "survey*.md"}
  - {op: code, target: python}
  - {op: tool, target: announce}
budget: {calls: 5000}
