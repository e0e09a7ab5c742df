"""Every limit, in one place. Each has a row in docs/limits.md, which says what happens past it."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

# Images and policies
DOCUMENT_BYTES = 32 * MIB  # of the file, and of its texts with aliases expanded
DOCUMENT_DEPTH = 32
DOCUMENT_NODES = 4_000_000  # with aliases expanded
ALIASED_NODES = 20_000  # of those, besides one for each character of the file
DOCUMENT_PROBLEMS = 100  # that are listed for one file
POLICY_RULES = 200_000
POLICY_FILES = 100  # with all that it includes
POLICY_WATCHED = 2000  # sources of labels and trust, stages, `after`s, `over`s and weights, in all
HALF_LIFE_SECONDS = 3600  # of the risk score, unless the policy says otherwise
QUARANTINE_CHOICES = 1000  # in one `enum`
QUARANTINE_FIELDS = 16
PATTERN_CHARS = 4096  # a glob, a regular expression or a CEL expression
WHEN_GROWTH = 100_000  # how many times over an expression's loops may copy a value
WHEN_WORK = 1_000_000_000  # turns of its loops, times the bytes that each turn might scan
WHEN_TURNS = 10_000  # fixed by cel-cpp, which ends an evaluation with an error after so many
WHERE_WORK = 1_000_000  # values that a trusted source's `where` may go through in one result
GOAL_CHARS = 100_000  # of one goal, in which `from` looks
GOAL_VALUES = 1000  # of one argument, that `from` looks for in the goal
AFTER_LINE_CHARS = 65_536  # of a line that is compared word by word, since shlex is quadratic
DECIDING_RULES = 8  # ids in one decision, since they go into every record

# The tools for writing policies
DIFF_RIVALS = 16  # rules tried, from each list of likely ones, as the cover of one rule
DIFF_SPLITS = 64  # cases that one rule's lists and ranges are split into
DIFF_COMPARISONS = 300_000  # made in all, for one set of rules, to show that others don't meet them
DIFF_NEIGHBOURS = 24  # rules that a guess takes its values from
DIFF_GUESSES = 400  # for one finding
DIFF_STEPS = 60_000  # decided in all, after which findings stay unknown
NEAR_MISSES = 8
REMEDIES = 5  # besides a change to the policy
REMEDY_GUESSES = 200
REMEDY_EDITS = 8  # in one change to the policy
CASE_STEPS = 100_000  # in one file, counting repeats
DIFF_REPEATS = 1000  # of one step, to reach a limit
LEARNED_IMAGES = 8  # that get rules of their own
LEARNED_COMMAND_CHARS = 120  # of a command that is spelt out
LEARNED_PATTERNS = 24  # in one list, beyond which less evidence will do
LEARNED_FORMS = 4  # of one tool's arguments, that get a rule each
LEARNED_VALUES = 8  # of one argument

# Command lines: past these, what a line runs is unknown
COMMAND_CHARS = 1 * MIB  # of a line, and of all the commands found in it
COMMAND_PARTS = 1000  # different commands in a line
COMMAND_DEPTH = 40  # blocks, substitutions and wrappers inside one another
COMMAND_STEPS = 500_000  # pieces of syntax tried in one line, which bounds the time
COMMAND_OPTION_WORDS = 64  # of one wrapper, since getopt is quadratic

# Calls
VALUE_BYTES = 128 * MIB  # one call's arguments, or its result
VALUE_DEPTH = 128
CALL_DEPTH = 16  # calls made inside calls
HOST_THREADS = 64  # blocking tools that run at once for async callers
APPROVAL_SECONDS = 7 * 24 * 3600
LATE_OUTCOME_SECONDS = 10  # how long closing waits for external calls that have started
TICK_SECONDS = 0.02  # how often outcomes are synced and other writers' records are noticed
SLOW_SYNC_SECONDS = 0.001  # past this, async callers commit on a thread

# A PostgreSQL store
LEASE_SECONDS = 10  # unless LIBOS_LEASE says otherwise
DATABASE_WAIT_SECONDS = 300  # for its server to come back, unless LIBOS_DATABASE_WAIT does
NODE_BEAT_SECONDS = 0.25  # how often a node of a cluster looks at the others, and at what they left
NODE_RETRY_SECONDS = 5  # until it looks again at a process that it could not run
NODE_FOLDER_SECONDS = 1.5  # for which it leaves a process to nodes that have its workspace's folder
NODE_LOOKAHEAD = 1024  # due processes that it watches in one beat
NODE_REASONS = 1000  # processes of which it tells `show` why it can't run them
NODE_LINES = 10_000  # of its log, kept until `serve` fetches them

# Trees of processes
TREE_DEPTH = 32  # levels of children
GRANT_SOURCES = 1000  # grants of its ancestors that one grant of a child may rest on
SPAWN_GRANTS = 1000  # in one `spawn` or `restrict`
ASKED_CHARS = 256 * KIB  # of the grants or the image that an agent writes
ASKED_REGEXES = 64  # in those
MAILBOX_MESSAGES = 10_000  # sent to one process and not yet received
FOLLOWED_STEPS = 100  # in one piece of `follow`
EVICT_SECONDS = 0.5  # a process that has only waited for this long gives up its memory
EVICT_SECONDS_PER_STEP = 0.005  # or for this long for each step that it would have to replay
WAKE_SECONDS = 0.005  # how often evicted processes are checked for a reason to wake
RELOAD_SECONDS = 0.2  # how often a policy file is checked for changes

# Replay
SETTLE_TICKS = 8  # turns of the event loop between two results of overlapping calls
STUCK_SECONDS = 0.5  # how much longer than before a program may take over its next call
DIVERGENCE_SECONDS = 60  # and the most that is allowed for how long it took before

# Workspaces
WORKSPACE_FILES = 500_000
WORKSPACE_BYTES = 8 * GIB
FILE_BYTES = 100 * MIB  # a larger file stays out of the snapshot and can't be read
PATH_BYTES = 4096
NAME_BYTES = 255
FOLDER_DEPTH = 128
LINK_HOPS = 40
SEARCH_MATCHES = 1000
SEARCH_LINE_BYTES = 500
PATCH_BYTES = 1 * MIB  # of a file that `diff` shows
DIFF_WORK = 20_000_000  # comparisons of lines, at a guess, for one file's diff
MOVABLE_FILES = 5000  # copied at most into an overlay, so that a command can rename their folders
MOVABLE_BYTES = 128 * MIB
KEPT_LAYERS = 32  # per folder, besides those in use and those below a kept one
CACHED_NODES = 8192  # of trees, decoded
CACHED_FOLDERS = 200_000  # live ones whose listing is remembered
BLOB_BATCH_BYTES = 16 * MIB
GC_WAIT_SECONDS = 10  # for snapshots and commands that have blobs off the record

# Sandboxed code
CODE_SECONDS = 30
CODE_MAX_SECONDS = 3600
CODE_MEMORY_BYTES = 512 * MIB
CODE_OUTPUT_BYTES = 1 * MIB
CODE_SLOTS = 8  # guests that run at once
CODE_ERROR_CHARS = 20_000
CODE_REQUEST_ITEMS = 2_000_000  # parsed, an item takes twenty times the room of its text
CODE_RANDOM_BYTES = 4096  # in one request; CPython asks for 256

# Commands: each call's limits, unless the image or the call says otherwise
EXEC_SECONDS = 600
EXEC_MEMORY_BYTES = 4 * GIB
EXEC_PROCESSES = 1024  # threads count too
EXEC_DISK_BYTES = 8 * GIB
EXEC_OUTPUT_BYTES = 8 * MIB  # of each stream
EXEC_RAISE = 4  # how many times that an agent may ask for, unless its budget says otherwise
EXEC_LISTED_PATHS = 100  # in a result: of those hidden, not kept, or waiting for approval
EXEC_LISTED_DENIALS = 20
SPARES = 8  # sandboxes that one OS process has made ready ahead
SPARE_SECONDS = 120  # after which one is dropped
SPARE_WEIGHT = 1000  # files, or as many times 32 KiB, that are written out for one

# Network
CONNECT_SECONDS = 15  # for each address, and for the TLS handshake
CONNECT_ADDRESSES = 4  # of one name, that are tried
SILENCE_SECONDS = 600  # after which a peer counts as lost
HTTP_HEAD_BYTES = 64 * KIB
POOLED_CONNECTIONS = 16  # idle ones, of one process or command
REUSE_SECONDS = 30
REUSE_TO_WRITE_SECONDS = 1  # a server that hangs up as a write is sent makes its outcome unknown
FETCH_SECONDS = 120  # for one hop
FETCH_BYTES = 32 * MIB  # of a response, once decompressed
FETCH_REDIRECTS = 10
SCRUBBED_BYTES = 8  # of an encoding of a secret, as a shorter one would turn up in innocent data
PROXY_CONNECTIONS = 256  # of one command, at once; more wait in the backlog
PROXY_UPLOAD_BYTES = 1 * GIB
PROXY_RECORDED_BYTES = 1 * MIB  # of one body; of a larger one, also its size and digest
PROXY_LATE_ANSWER_SECONDS = 2  # that a write in flight gets after its command has ended

# JSON Schemas, of objects and of registered tools
SCHEMA_CHARS = 16 * KIB  # of a tool's
SCHEMA_STEPS = 200_000  # in one check, besides one for each 10 characters of the value
SCHEMA_PATTERN_BYTES = 256 * KIB  # of a compiled pattern
ARGUMENT_CHARS = 1 * MIB  # of one call of a registered tool

# Models
MODEL_RETRIES = 3
MODEL_SECONDS = 600
MODEL_CALLS = 200  # the `calls` budget of a model image that names none
PARALLEL_TOOL_CALLS = 16
TOOL_RESULT_CHARS = 50_000  # of one result, as the model sees it

# Scheduling and budgets
PRIORITY_RANGE = 10  # either side of 0
WEIGHT_RANGE = 1000  # and its reciprocal
PRIORITY_SECONDS = 10  # within a family, a level of priority is worth having waited this long
URGENT_SECONDS = 3600  # a deadline nearer than this is worth up to one level
LONGEST_HOLD_SECONDS = 60  # of one slot, that is counted against a family
MODEL_SLOTS = 64  # calls at once to one model on one server
RETRY_AFTER_SECONDS = 120  # the longest for which a server's word shuts its pool
SANDBOX_SLOTS = {"code": 16, "exec": 32}
MODEL_REPEATS = 10  # turns of a `model:` image
PROGRAM_REPEATS = 25  # rounds of a program's cycle of calls
LONE_REPEATS = 1000  # of a program's one call, if that is not external
REMEMBERED_CALLS = 256  # and so the longest cycle that is noticed
PRICE_USD = 1_000_000  # the most that a million tokens can be said to cost

# Object Memory, and what a model is shown
KEY_CHARS = 512
PAGE_ENTRIES = 1000
LEAST_WINDOW = 1000  # tokens
OBJECT_BYTES = 16 * MIB
INDEXED_CHARS = 1_000_000  # of one object
QUERY_WORDS = 32
QUERY_CHARS = 1000
SNIPPET_CHARS = 200
WINDOW_TOKENS = 128_000  # unless the `window` setting says otherwise
PREVIEW_CHARS = 4000
HANDLE_MATCHES = 50

# Registered tools, WASI modules and skills
REGISTERED = 256  # tools of one process, and images
TOOL_TESTS = 32
TOOL_GRANTS = 100
TOOL_SOURCE_CHARS = 1_000_000
TOOL_DESCRIPTION_CHARS = 4096
MODULE_BYTES = 32 * MIB
COMPILE_SECONDS = 60
COMPILE_MEMORY_BYTES = 1 * GIB
COMPILED_BYTES = 1 * GIB  # kept in all; past it, the oldest are compiled again when needed
SKILLS = 256
SKILL_FILE_BYTES = 1 * MIB
SKILL_LISTED_FILES = 200
SKILL_DESCRIPTION_CHARS = 1024  # fixed by the specification, as the form of a name is

# The MCP gateway
MCP_MESSAGE_BYTES = 32 * MIB  # one message, from either side
MCP_DEPTH = 250  # of one message
MCP_BACKLOG_BYTES = 2 * MCP_MESSAGE_BYTES  # what a peer may leave unread
MCP_RESULT_BYTES = 4 * MIB
MCP_WAIT_SECONDS = 45  # for an approval; most clients give up on a call after 60
MCP_RELIST_SECONDS = 30  # for a server that changes its tools and doesn't say so
MCP_TOOLS = 2000
MCP_PAGES = 100
MCP_PATHS = 10_000  # that one call may touch
MCP_REQUESTS = 1024  # of one client
MCP_SERVER_REQUESTS = 64  # that one server can have open, or put in one result
MCP_FLOOD_MESSAGES = 10_000  # of a server's that answer no request
MCP_FLOOD_SECONDS = 10
MCP_FLOOD_UNIT_BYTES = 8192  # a larger message counts as several
MCP_EXIT_SECONDS = 2  # that a server gets after its input has ended, and again after SIGTERM
MCP_SANDBOX_EXIT_SECONDS = 60  # as its changes have to be stored
MCP_SLOW_SECONDS = 30  # after which one of several servers is left out of a greeting or a list
MCP_CONNECT_SECONDS = 10
MCP_GIT_SECONDS = 5
MCP_LAST_SECONDS = 10  # for the requests that are open when stdin ends
MCP_TOKEN_CHARS = 16  # at least
MCP_SESSIONS = 32  # one more ends the one that has been idle for longest
MCP_STRAY_SECONDS = 10  # for an answer, once a server has printed what is not JSON-RPC
MCP_TASKS = 256  # of one client that can be fetched; those that have ended go first

# Claude Code. Its hook's own two are in cli/hook.py, which must start without importing this
CLAUDE_SEARCHED_ENTRIES = 200_000
CLAUDE_COMMAND_PATHS = 5_000  # that the words of one line may name, with wildcards expanded
CLAUDE_HIDDEN_PATHS = 1_000  # that one Grep can be told to leave out
CLAUDE_KNOWN_SESSIONS = 10_000  # the latest of Claude's, whose model calls the relay takes
CLAUDE_IDLE_SECONDS = 0.25  # after which a run lets go of its session
CLAUDE_SILENT_SECONDS = 600  # on either side of the relay

# The decision API
PERMIT_SECONDS = 60  # to redeem a permit in
REPORT_SECONDS = 3600  # to report in, before the outcome counts as unknown
API_REPORT_SECONDS = 7 * 86_400  # the longest that an executor can ask for
API_WAIT_SECONDS = 60
PORTAL_CONNECTIONS = 32  # of one command, at once; more wait in the backlog

# Framework adapters, and the recording of their model calls
TURN_WAIT_SECONDS = 600  # for another turn of the same conversation to end
UNFINISHED_REPLIES = 1000  # that a session keeps ready for a repeat
STREAM_CLOSE_SECONDS = 2  # that closing a stream waits for its record
SHORTEST_KEY_CHARS = 8  # a shorter API key is a stand-in, which replies may have by chance
SHORTEST_WORD_KEY_CHARS = 20  # likewise for one of letters alone
REPLY_TOKENS = 8192  # the cap on a reply that needs one and has none
MODEL_CONNECT_SECONDS = 10
MODEL_ERROR_CHARS = 500  # of a server's own words in an error
DIVERGENCE_LINES = 60  # of the diff that a failed replay shows
DIVERGENCE_CHARS = 200  # of a value or a line there

# Bundles
BUNDLE_BYTES = 16 * GIB
BUNDLE_LINE_BYTES = 384 * MIB  # a record with the largest payload, in base64
BUNDLE_LINE_ITEMS = 4_000_000  # values in one line's JSON

# Counterfactuals
MODEL_CHARS = 200  # of the name of a fork's model

# Questions and exports
SEARCH_PAGE = 1000  # steps
SEARCH_WAIT_SECONDS = 60  # for someone else who is writing the search index
EXPLAIN_VALUES = 32  # of one step's arguments, that are traced to where they came from
EXPLAIN_SHORTEST_CHARS = 3  # of such a value, as a shorter one turns up anywhere
SHOWN_ERASED = 20  # processes that `audit erase` lists as going, or as staying
EXPLAIN_HOPS = 32  # from one process to another
EXPORT_BATCH = 512  # records between two saves of a cursor
EXPORT_POLL_SECONDS = 0.25
EXPORT_SECONDS = 10  # for a collector or a webhook's receiver to answer
METRIC_SERIES = 200  # of one metric; any more are counted together as "other"
METRIC_OPEN_CALLS = 10_000  # that are being timed
WEBHOOK_RETRY_SECONDS = 600  # the longest wait between two attempts
TIMELINE_FOLD_STEPS = 1000  # a longer run is paged through the search index

# The console
CONSOLE_LINK_SECONDS = 900  # in which a login link has to be opened
CONSOLE_LOGIN_SECONDS = 12 * 3600
CONSOLE_LOGINS = 16  # of one token; another ends the oldest
CONSOLE_THREADS = 4
CONSOLE_PROCESSES = 25  # trees, or forks, on a page
CONSOLE_CHILDREN = 6  # shown under each tree's first process
CONSOLE_REQUESTS = 20  # on a page
CONSOLE_STEPS = 50  # on a page
CONSOLE_CHANGES = 200  # that what-if lists
CONSOLE_CHARS = 600  # of a value in a list of steps
CONSOLE_ENTRIES = 30  # of a list, a mapping or a diff there
CONSOLE_DIFFS = 5  # of one step there
CONSOLE_FILES = 200  # whose diffs a request or a step's own page shows
CONSOLE_WHOLE_CHARS = 1_000_000  # of a value there; a larger action is not approved in the console
CONSOLE_DEPTH = 3  # levels of a value that get a column each

# Keys and witnesses
SIGNER_SECONDS = 10  # for an ssh-agent to sign in
WITNESS_SECONDS = 10  # of silence, in either direction
WITNESS_BYTES = 65_536  # of a request or an answer
WITNESS_CONNECTIONS = 64
WITNESS_TRIES = 4  # when others publish the same log at once
