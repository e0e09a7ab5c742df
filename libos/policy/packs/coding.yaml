# Coding agents: no rewritten history or root, and a person sees what is published or runs later.
#
# It only restricts. Command rules see command lines, not what a script or `make` goes on to do.
rules:
  - id: coding-force-push
    effect: deny
    op: exec
    target: [git push -f, git push --force-with-lease, git push --mirror, git push --delete, git push -d]
    reason: That would rewrite or delete what others have. Push a new commit.

  - id: coding-root
    effect: deny
    op: exec
    target: [sudo, doas, su]
    reason: Work without root. If the command is computed or piped to a shell, spell it out.

  - id: coding-skip-hooks
    effect: deny
    op: exec
    target: [git commit --no-verify, git commit -n, git push --no-verify]
    reason: Fix what the hooks report.

  - id: coding-publish
    effect: defer
    op: exec
    target:
      [git push, gh pr merge, gh release create, gh repo delete, npm publish, pnpm publish,
       yarn publish, cargo publish, uv publish, poetry publish, twine upload, docker push]
    reason: This leaves the machine for good.

  - id: coding-infrastructure
    effect: defer
    op: exec
    target:
      [terraform apply, terraform destroy, kubectl apply, kubectl delete, helm install,
       helm upgrade, helm uninstall]
    reason: This changes live systems.

  - id: coding-discard
    effect: defer
    op: exec
    target: [git reset --hard, git clean -f, git stash drop, git stash clear]
    reason: This throws away work that is not committed.

  - id: coding-keys
    effect: deny
    op: [fs.read, fs.write]
    target: ["**/*.key", "**/*.p12", "**/*.pfx", "**/*.jks", "**/*.tfstate", "**/*.tfstate.backup"]
    reason: Keys and Terraform state hold secrets.

  - id: coding-automation
    effect: defer
    op: fs.write
    target:
      ["**/.github/workflows", "**/.github/actions", "**/.gitlab-ci.yml", "**/.circleci",
       "**/Jenkinsfile", "**/.husky", "**/.pre-commit-config.yaml", "**/.vscode/tasks.json",
       "**/.devcontainer"]
    reason: These files run by themselves later, outside the sandbox.

  - id: coding-agent-settings
    effect: defer
    op: fs.write
    target: ["**/.claude", "**/.cursor", "**/.mcp.json", "**/CLAUDE.md", "**/AGENTS.md"]
    reason: Later agents obey these files.
