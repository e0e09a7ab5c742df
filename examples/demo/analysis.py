"""Runs in the WebAssembly sandbox, where `libos.fs` is the only way to a file."""

import ast
import hashlib
import json
import re
from collections import Counter, defaultdict, deque
from pathlib import PurePosixPath

import libos

# Every read goes on record, so a large folder is surveyed from the top down to these limits.
MOST_CALLS, MOST_BYTES = 3000, 100_000_000
PARSED_BYTES = 500_000
ROWS = 5

sizes, lines, markers, functions = Counter(), Counter(), Counter(), Counter()
copies, unread = defaultdict(list), {}


def examine(path, data):
    sizes[path] = len(data)
    if data:
        copies[hashlib.sha256(data).digest()].append(path)
    if b"\0" in data:
        return
    lines[path] = data.count(b"\n") + (data[-1:] not in (b"", b"\n"))
    markers[path] = len(re.findall(rb"TODO|FIXME", data))
    if path.endswith(".py") and len(data) <= PARSED_BYTES:
        try:
            tree = ast.parse(data)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                functions[f"{path}:{node.lineno} {node.name}"] = node.end_lineno - node.lineno + 1


def walk():
    """Returns how many files and folders it did not get to."""
    pending, calls, read = deque([""]), 0, 0
    while pending and calls < MOST_CALLS and read < MOST_BYTES:
        path, calls = pending.popleft(), calls + 1
        try:
            if not path or path.endswith("/"):
                pending += [path + name for name in libos.fs.list(path or ".")]
            else:
                examine(path, libos.fs.read_bytes(path))
                read += sizes[path]
        except (OSError, ValueError, libos.Denied) as error:
            unread[path] = getattr(error, "strerror", None) or str(error)
    return len(pending)


def section(title, header, rows):
    def cell(value):
        text = f"{value:,}" if isinstance(value, int) else value
        return (text if text.isprintable() else ascii(text)).replace("|", "\\|")

    table = [
        f"| {' | '.join(map(cell, row))} |\n" for row in (header, ["---"] * len(header), *rows)
    ]
    return f"\n## {title}\n\n{''.join(table)}" if rows else ""


left = walk()
kinds = defaultdict(list)
for path in sizes:
    kinds[(PurePosixPath(path).suffix.lower() or "other") if path in lines else "binary"] += [path]
totals = [
    (kind, len(paths), sum(lines[path] for path in paths), sum(sizes[path] for path in paths))
    for kind, paths in kinds.items()
]
twins = [(" = ".join(paths[:3]), len(paths)) for paths in copies.values() if len(paths) > 1]

headline = f"Read {len(sizes):,} files: {lines.total():,} lines and {sizes.total():,} bytes."
if left:
    headline += f" That is the survey's limit, with {left:,} more files and folders in sight."
report = [
    f"# Survey\n\n{headline}\n",
    section("Kinds", ("Kind", "Files", "Lines", "Bytes"), sorted(totals, key=lambda r: -r[3])[:8]),
    section("Largest files", ("File", "Bytes"), sizes.most_common(ROWS)),
    section("Longest Python functions", ("Function", "Lines"), functions.most_common(ROWS)),
    section("TODO and FIXME", ("File", "Count"), (+markers).most_common(ROWS)),
    section("Same content", ("Files", "Copies"), sorted(twins, key=lambda r: -r[1])[:ROWS]),
    section(f"Not read: {len(unread):,}", ("Path", "Why"), [*unread.items()][:ROWS]),
]
print(json.dumps([headline, "".join(report)]))
