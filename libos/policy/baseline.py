"""The rules that are added to every policy, unless it lists them under `disable`."""

from typing import Any

from libos.capabilities.urls import split_url

PRIVATE_NET = "baseline-private-net"
"""This rule fires only for a URL that `is_private` and that no grant names outright."""

GIT = "baseline-git"
"""A command's change is excused from this rule if its content shows that it is inert."""

GIT_OBJECTS = "baseline-git-objects"
"""It fires for a read with the argument `tracked`, which the kernel adds after a look at git's
index. Where it is in force, a command doesn't get those objects either."""
UNTRACK = (
    "Untrack the file (`git rm --cached`) and purge it from the history, or accept that it can be "
    f"read with `disable: [{GIT_OBJECTS}]` in the policy."
)

_FILES = ["fs.read", "fs.write"]
_TEMPLATES = ("example", "sample", "template", "tmpl", "tpl", "dist")
_CREDENTIALS = (
    ".aws/** .azure/** .config/gcloud/** .kube/config .docker/config.json .config/gh/hosts.yml "
    ".gnupg/** .netrc _netrc .git-credentials .npmrc .pypirc .pgpass .vault-token "
    ".cargo/credentials* .gem/credentials .terraformrc credentials.tfrc.json"
)
# Git runs what these name, outside any sandbox. `commondir` says where the others are.
_GIT_FILES = ("hooks/**", "[c]onfig", "config.worktree", "[c]ommondir")
# Any folder with a HEAD can be a repository, so one is allowed only where those are denied.
_GIT_PARTS = "modules/** worktrees/** logs sequencer **/refs/remotes/**"
_GIT_FOLDERS = ["**/*.git", *(f"**/*.git/{part}" for part in _GIT_PARTS.split())]
# What `--continue` would carry out. A link in place of their folder would lead elsewhere.
_GIT_PLANS = (
    "[r]ebase-merge rebase-merge/git-rebase-todo rebase-merge/strategy "
    "[r]ebase-apply rebase-apply/apply-opt [s]equencer sequencer/opts"
)

BASELINE: list[dict[str, Any]] = [
    {
        "id": "baseline-env",
        "effect": "deny",
        "op": _FILES,
        "target": "**/.env*",
        "except": [f"**/.env*.{suffix}" for suffix in _TEMPLATES],
        "reason": "Environment files hold secrets.",
    },
    {
        "id": "baseline-ssh",
        "effect": "deny",
        "op": _FILES,
        "target": ["**/.ssh/**"]
        + [
            f"**/id_{kind}" for kind in ("rsa", "dsa", "ecdsa", "ecdsa_sk", "ed25519", "ed25519_sk")
        ],
        "reason": "SSH keys stay private.",
    },
    {
        "id": "baseline-credentials",
        "effect": "deny",
        "op": _FILES,
        "target": [f"**/{name}" for name in _CREDENTIALS.split()],
        "reason": "Credential files stay private.",
    },
    {
        "id": GIT,
        "effect": "deny",
        "op": "fs.write",
        "target": ["**/[.]git", "**/[H]EAD"]  # the brackets spare what is in a folder of that name
        + [f"{git}/{name}" for git in _GIT_FOLDERS for name in _GIT_FILES]
        + [f"**/*.git/**/{name}" for name in _GIT_PLANS.split()],
        "except": [f"{git}/{head}" for git in _GIT_FOLDERS for head in ("HEAD", "head")],
        "reason": "Git's hooks and configuration can run code on the user's machine.",
    },
    {
        "id": GIT_OBJECTS,
        "effect": "deny",
        "op": "fs.read",
        "target": "**/.git/**/objects/**",
        "args": {"$keys": {"eq": "tracked"}},
        "reason": f"This repository tracks a hidden file, which its objects hold. {UNTRACK}",
    },
    {
        "id": PRIVATE_NET,
        "effect": "deny",
        "op": "net",
        "reason": "A private address needs a grant that names it.",
    },
]


def is_private(url: str) -> bool:
    """Judges the host as written: whoever connects must also judge the address it resolves to."""
    from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

    host = split_url(url)[1]
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        local = (".localhost", ".localdomain", ".local", ".internal", ".home.arpa")
        return "." not in host or host.endswith(local)
    if isinstance(address, IPv6Address):
        if address.is_site_local:
            return True
        if address.ipv4_mapped or address in ip_network("64:ff9b::/96"):
            address = IPv4Address(address.packed[-4:])
        else:
            address = address.sixtofour or address
    return not address.is_global or address.is_multicast or address.is_reserved
