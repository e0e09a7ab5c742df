# In a git repository: agentctl mcp --config PATH/servers.yaml --workspace .
policy: policy.yaml
servers:
  files:
    command: [npx, -y, "@modelcontextprotocol/server-filesystem", "${workspaceFolder}"]
  git:
    command: [uvx, mcp-server-git, --repository, "${workspaceFolder}"]
