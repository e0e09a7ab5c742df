name: supervisor
program: team.py:supervisor
grants:
  - {op: supervise, target: worker}
  - {op: send, target: planner}
