name: planner
program: team.py:planner
tools: [team.py:publish]
policy: policy.yaml
grants:                       # all that the team may do; each child gets a part of it
  - {op: spawn, target: [worker, supervisor]}
  - {op: [memory.read, memory.write], target: "team/*"}
  - {op: register, target: total}
  - {op: code, target: python}
  - {op: tool, target: total}
  - {op: tool, target: publish, uses: 3}
  - {op: supervise, target: worker}
  - {op: send, target: planner}
budget: {calls: 500, processes: 10, depth: 1}
