# The git MCP server: it reads, stages and commits, and a person approves a checkout or reset.
#
# The gateway also judges the files that a call shows or changes. Under `default: deny`, permit
# fs.read and fs.write for them.
rules:
  - id: mcp-git-routine
    effect: permit
    op: tool
    target:
      [git_status, git_log, git_branch, git_show, git_diff, git_diff_staged, git_diff_unstaged,
       git_add, git_commit, git_create_branch]

  - id: mcp-git-switch
    effect: defer
    op: tool
    target: [git_checkout, git_reset]
    reason: This changes the files or the index under whoever else is working here.
