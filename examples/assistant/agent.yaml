# An agent with no code: a model, and the tools that follow from its grants. With Ollama:
#
#   export OPENAI_BASE_URL=http://127.0.0.1:11434/v1
#   agentctl run examples/assistant/agent.yaml "Mend the typos in the README" --workspace FOLDER
#
# Its edits land on a branch. `agentctl diff PID` shows them and `agentctl apply PID` writes them.
name: assistant
model: openai:qwen3:8b # or another name that your server has, or anthropic:NAME
instructions: |
  You help with the project in the workspace. Read a file before you change it, and use Python
  for counting and arithmetic. If an action is denied, find another way or say why you can't.
  Finish with a short account of what you changed.
policy: policy.yaml
grants:
  - {op: fs.read, target: "**"}
  - {op: fs.write, target: "**"}
  - {op: code, target: python}
  - {op: ask}
budget: {calls: 200, tokens: 500000}
