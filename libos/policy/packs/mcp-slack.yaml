# The Slack MCP server: it reads freely, a person approves posts, and none may call out everyone.
#
# Names are those of @modelcontextprotocol/server-slack.
labels:
  untrusted:
    - op: tool
      target: &reads
        [slack_list_channels, slack_get_channel_history, slack_get_thread_replies, slack_get_users,
         slack_get_user_profile]

rules:
  - {id: mcp-slack-read, effect: permit, op: tool, target: *reads}
  - {id: mcp-slack-react, effect: permit, op: tool, target: slack_add_reaction}

  - id: mcp-slack-post
    effect: defer
    op: tool
    target: &posts [slack_post_message, slack_reply_to_thread]
    remember: [channel_id]
    expires: 8h
    reason: People will read this as the bot's word.

  - id: mcp-slack-everyone
    effect: deny
    op: tool
    target: *posts
    args: {text: {regex: '<!(channel|here|everyone)\b'}}
    reason: Don't notify a whole channel.

  - id: mcp-slack-flood
    effect: deny
    op: tool
    target: *posts
    over: {max: 20, per: 10m, by: args.channel_id}
