"""The real Claude Code, as the SDK bundles it, with a home of its own and a scripted model."""

import importlib.util
import os
import tempfile
from functools import cache
from pathlib import Path

MODEL = "claude-sonnet-4-5"
QUIET = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
    "CLAUDE_AGENT_SDK_SKIP_VERSION_CHECK",
    "DISABLE_AUTOUPDATER",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_TELEMETRY",
)


@cache
def short_folder(_):
    """Its sandbox makes sockets there, and a socket's path has at most 108 bytes."""
    return tempfile.TemporaryDirectory()


def path():
    return Path(importlib.util.find_spec("claude_agent_sdk").origin).parent / "_bundled/claude"


def environment(folder):
    """All of it: nothing of the user's is passed on. Call it while the scripted model serves."""
    for name in ("home/.claude", "tmp"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    url = os.environ["ANTHROPIC_BASE_URL"]
    return dict.fromkeys(QUIET, "1") | {
        "PATH": "/usr/bin:/bin",
        "HOME": f"{folder}/home",
        "TMPDIR": short_folder(folder).name,
        "XDG_RUNTIME_DIR": f"{folder}/tmp",
        "CLAUDE_CONFIG_DIR": f"{folder}/home/.claude",
        "LIBOS_HOME": os.environ["LIBOS_HOME"],
        "LIBOS_DATABASE_URL": os.environ.get("LIBOS_DATABASE_URL", ""),
        "ANTHROPIC_API_KEY": "sk-test",
        "ANTHROPIC_BASE_URL": url,
        "HTTPS_PROXY": url,  # which refuses, so that nothing else can leave the machine
        "NO_PROXY": "127.0.0.1",
    }
