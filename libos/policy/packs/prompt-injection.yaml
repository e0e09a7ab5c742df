# Prompt injection: once an agent has read outside text, a person sees what it sends or changes.
#
# A tool counts as one that only reads by its name. Add any files that outsiders write:
#   labels: {untrusted: [{op: fs.read, target: "inbox/**"}]}
labels:
  untrusted:
    - {op: net}
    - {op: exec, target: [curl, wget, gh, git clone, git fetch, git pull]}
    # Any tool's result may hold an outsider's words, so all count but those that only keep house.
    - op: tool
      except:
        [Agent, Task, AskUserQuestion, EnterPlanMode, ExitPlanMode, Skill, TaskCreate, TaskGet,
         TaskList, TaskUpdate, TodoWrite, ToolSearch, get_current_time, convert_time]

rules:
  - id: prompt-injection-tools
    effect: defer
    op: tool
    except:
      [Agent, Task, AskUserQuestion, EnterPlanMode, ExitPlanMode, Skill, TaskCreate, TaskGet,
       TaskList, TaskUpdate, TodoWrite, ToolSearch, get_current_time, convert_time,
       # Readers. `fetch` is judged by its URL as well, below.
       "get_*", "list_*", "read_*", "search_*", "describe_*", "*_read", WebSearch, fetch,
       directory_tree, git_status, "git_diff*", git_log, git_show, git_branch, "slack_get_*",
       "slack_list_*", "resources:read", "prompts:get*"]
    labelled: untrusted
    reason: This process has read outside text, which may be what asks for this.

  - id: prompt-injection-requests
    effect: defer
    op: net
    labelled: untrusted
    unless: {args: {method: [GET, HEAD]}, from: {$target: goal}}
    reason: A URL or a body can carry data out, and the user didn't name this page.

  - id: prompt-injection-commands
    effect: defer
    op: exec
    except: [ls, cat, head, tail, wc, grep, pwd, echo, git status]
    labelled: untrusted
    reason: This process has read outside text, and a command can do anything.

  - id: prompt-injection-persistence
    effect: defer
    op: fs.write
    target: ["**/.*/**", "**/CLAUDE.md", "**/AGENTS.md", "**/SKILL.md", "@/**"]
    labelled: untrusted
    reason: Other agents and programs obey these files, so an injected instruction would last.
