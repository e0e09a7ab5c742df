name: worker
program: team.py:worker
budget: {calls: 100}
