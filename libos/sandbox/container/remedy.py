"""Say why a sandbox can't start on this host, and what to do about it."""

import os
import shutil
import sys
from pathlib import Path

INSTALLERS = {
    "apt-get": "apt-get install",
    "dnf": "dnf install",
    "pacman": "pacman -S",
    "zypper": "zypper install",
    "apk": "apk add",
}
# Settings that forbid user namespaces, with the value that does and the fix.
SWITCHES = {
    "kernel/apparmor_restrict_unprivileged_userns": (
        "1",
        "AppArmor restricts user namespaces. Give bwrap a profile with the `userns,` rule, or run "
        "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`.",
    ),
    "kernel/unprivileged_userns_clone": (
        "0",
        "User namespaces are off. Run `sudo sysctl kernel.unprivileged_userns_clone=1`.",
    ),
    "user/max_user_namespaces": (
        "0",
        "User namespaces are off. Run `sudo sysctl user.max_user_namespaces=15000`.",
    ),
}
SETTINGS = Path("/proc/sys")
USE_OCI = "name an OCI image with `sandbox: {image: NAME}`"


def missing_bubblewrap() -> str:
    if sys.platform != "linux":
        return f"Nothing ran: bubblewrap needs Linux. Install podman or Docker and {USE_OCI}."
    return f"Nothing ran: bubblewrap (bwrap) is not on the PATH. {_install('bubblewrap')}"


def missing_engine() -> str:
    return f"Nothing ran: an OCI image needs podman or Docker on the PATH. {_install('podman')}"


def bubblewrap_failed(said: str) -> str:
    return f"Nothing ran: bubblewrap could not start ({said.strip()}). {_bubblewrap_fix(said)}"


def engine_failed(engine: str, image: str, said: str) -> str:
    if any(words in said for words in ("image not known", "No such image")):
        fix = f"libos never pulls an image: run `{engine} pull {image}` first."
    elif "uidmap" in said or "subuid" in said:
        fix = "Rootless podman needs newuidmap, and a range in /etc/subuid and /etc/subgid."
    else:
        fix = f"The image needs /bin/sh and cat. Try `{engine} run --rm {image} true` by hand."
    return f"Nothing ran: {engine} could not start {image} ({said.strip()}). {fix}"


def _bubblewrap_fix(said: str) -> str:
    if "Unknown option" in said:
        return f"It is too old. {_install('bubblewrap')}"
    if any(words in said for words in ("namespace", "not permitted", "uid map")):
        for name, (forbidding, fix) in SWITCHES.items():
            if (SETTINGS / name).exists() and (SETTINGS / name).read_text().strip() == forbidding:
                return fix
        if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
            return (
                "This container forbids user namespaces. Start it with `--security-opt` set to "
                "each of seccomp=unconfined, apparmor=unconfined and systempaths=unconfined."
            )
        return f"Allow unprivileged user namespaces on this host, or {USE_OCI}."
    return f"Run `agentctl doctor` to try it alone, or {USE_OCI}."


def _install(package: str) -> str:
    for tool, words in INSTALLERS.items():
        if shutil.which(tool, path="/usr/bin:/bin:/sbin"):
            return f"Run `{'sudo ' if os.getuid() else ''}{words} {package}`."
    return f"Install {package} with this system's package manager."
