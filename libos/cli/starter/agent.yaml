# An image: what an agent is, and what it is granted. Run it with `agentctl run agent.yaml`.
name: refunder

program: agent.py:main
# To have a model drive the same tool, replace `program` with these and give `run` a goal:
# model: openai:NAME
# instructions: You refund orders for a shop.

tools: [shop.py:refund]
policy: policy.yaml

# An action needs a grant here AND the consent of the policy.
grants:
  - {op: tool, target: refund, args: {amount: {gt: 0}}, uses: 5}
  # - {op: fs.read, target: "**"}             # files of the current folder
  # - {op: fs.write, target: "reports/**"}    # on a branch, until `agentctl apply`
  # - {op: code, target: python}              # Python in the WebAssembly sandbox

budget: {calls: 100}
