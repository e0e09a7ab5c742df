# GitHub's MCP server: it reads freely, a person approves writes, and main takes no direct push.
#
# Names are those of github/github-mcp-server. One that isn't listed gets the policy's default.
labels:
  untrusted:
    - op: tool
      target: &reads
        [get_me, get_commit, get_file_contents, get_repository_tree, get_tag, get_label,
         get_latest_release, get_release_by_tag, get_job_logs, get_discussion,
         get_discussion_comments, get_gist, get_notification_details, actions_get, actions_list,
         issue_read, pull_request_read, list_branches, list_commits, list_discussions, list_issues,
         list_notifications, list_pull_requests, list_releases, list_tags, search_code,
         search_issues, search_pull_requests]

rules:
  - {id: mcp-github-read, effect: permit, op: tool, target: *reads}

  - id: mcp-github-write
    effect: defer
    op: tool
    target:
      [add_issue_comment, add_comment_to_pending_review, assign_copilot_to_issue, issue_write,
       sub_issue_write, label_write, projects_write, create_branch, create_or_update_file,
       push_files, delete_file, create_pull_request, update_pull_request,
       update_pull_request_branch, request_copilot_review, create_gist, update_gist,
       create_repository, fork_repository]
    reason: Others will see this, and it may be public.

  - id: mcp-github-release
    effect: defer
    op: tool
    target:
      [merge_pull_request, pull_request_review_write, actions_run_trigger, run_workflow,
       rerun_workflow_run, rerun_failed_jobs, cancel_workflow_run, delete_workflow_run_logs]
    expires: 1h
    remember: false
    reason: This approves, merges or runs code in the user's name.

  - id: mcp-github-main
    effect: deny
    op: tool
    target: [create_or_update_file, push_files, delete_file]
    args: {branch: {regex: '^((refs/)?heads/)?(main|master)?$'}}
    reason: Push to another branch, and open a pull request.
