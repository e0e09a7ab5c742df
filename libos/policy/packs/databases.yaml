# Databases: SQL that reads goes through, the rest waits for a person, and nothing is dropped.
#
# For the Postgres and SQLite MCP servers, and any tool of these names with `sql` or `query`.
# A regex is no SQL parser: a SELECT can call a function that writes, and a keyword in a string
# trips a rule. The boundary is a database role with few privileges.
rules:
  - id: databases-destroy
    effect: deny
    op: tool
    target: &tools [query, execute_sql, run_sql, read_query, write_query, create_table]
    when: >-
      ['sql', 'query'].exists(name, name in args && args[name].matches(
      r'(?is)(^|;|\*/|\n)\s*(drop|truncate|grant|revoke|attach)\b|\b(alter|create)\s+(role|user|system)\b'))
    reason: Agents don't drop data or change who may reach it.

  - id: databases-host
    effect: deny
    op: tool
    target: *tools
    when: >-
      ['sql', 'query'].exists(name, name in args && args[name].matches(
      r'(?is)\b(pg_read_\w*file|pg_ls_dir|lo_import|lo_export|dblink\w*|load_extension|load_file)\b|\b(to|from)\s+program\b|\binto\s+(out|dump)file\b'))
    reason: That reaches the files or the network of the database's machine.

  - id: databases-change
    effect: defer
    op: tool
    target: *tools
    # Anything but one statement that starts as a read and has no word that writes.
    when: >-
      !('sql' in args || 'query' in args) ||
      ['sql', 'query'].exists(name, name in args && (
      !args[name].matches(r'(?is)^[\s(]*(select|with|explain|show|values)\b[^;]*;?\s*$') ||
      args[name].matches(r'(?i)\b(insert|update|delete|merge|into|create|execute|refresh|setval|set_config|pg_terminate_backend)\b')))
    reason: This may change data.
