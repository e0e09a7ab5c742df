# The filesystem MCP server: it reads freely, and a person approves each change.
#
# The gateway also judges each path as fs.read or fs.write, so the baseline and your rules for
# files apply. Under `default: deny`, permit those paths too.
rules:
  - id: mcp-filesystem-read
    effect: permit
    op: tool
    target:
      [read_file, read_text_file, read_media_file, read_multiple_files, list_directory,
       list_directory_with_sizes, directory_tree, search_files, get_file_info,
       list_allowed_directories]

  - id: mcp-filesystem-change
    effect: defer
    op: tool
    target: [write_file, edit_file, move_file, create_directory]
    reason: This changes files on the machine itself.
