"""The system calls that a command may not make: one table, as BPF and as an OCI profile."""

import errno
import functools
import json
import platform
import struct

from libos.errors import SandboxError

AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

# Numbers are for x86-64, then arm64.
REFUSED = {
    # Reaching into another process, the sandbox's init above all.
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    # State that namespaces don't divide, and large parts of the kernel that builds don't need.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "open_by_handle_at": (304, 265),
    # Changing what is seen. Mounting needs a capability, which only these could bring back.
    "unshare": (272, 97),
    "setns": (308, 268),
}
# A filter can't see what these are asked to do. Callers fall back when told they don't exist.
ABSENT = {"clone3": (435, 435), "io_uring_setup": (425, 425)}

CLONE, IOCTL, SOCKET, SOCKETPAIR = (56, 220), (16, 29), (41, 198), (53, 199)
CLONE_NEWUSER = 0x10000000
TYPING = (0x5412, 0x541C)  # TIOCSTI and TIOCLINUX put input into a terminal
FAMILIES = (1, 2, 10, 16)  # Unix, IPv4, IPv6 and netlink; vsock ignores network namespaces

LOAD, EQUAL, AT_LEAST, ANY_BIT, RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
ALLOW, FAIL, KILL = 0x7FFF0000, 0x00050000, 0x80000000
NUMBER, ARCH, FIRST, SECOND = 0, 4, 16, 24  # offsets in struct seccomp_data
X32 = 0x40000000


@functools.cache
def program() -> bytes:
    machine = platform.machine()
    if machine not in AUDIT_ARCH:
        raise SandboxError(f"There is no seccomp filter for {machine}. Use an OCI image instead.")
    column = list(AUDIT_ARCH).index(machine)
    allow, refuse = _op(RETURN, ALLOW), _op(RETURN, FAIL | errno.EPERM)
    absent = _op(RETURN, FAIL | errno.ENOSYS)
    families = _op(LOAD, FIRST) + b"".join(_when(EQUAL, n, allow) for n in FAMILIES)
    families += _op(RETURN, FAIL | errno.EAFNOSUPPORT)
    calls = {
        IOCTL: _op(LOAD, SECOND) + b"".join(_when(EQUAL, n, refuse) for n in TYPING) + allow,
        CLONE: _op(LOAD, FIRST) + _when(ANY_BIT, CLONE_NEWUSER, refuse) + allow,
        SOCKET: families,
        SOCKETPAIR: families,
        **dict.fromkeys(REFUSED.values(), refuse),
        **dict.fromkeys(ABSENT.values(), absent),
    }
    native = _op(LOAD, NUMBER) + _when(AT_LEAST, X32, absent)
    native += b"".join(_when(EQUAL, call[column], then) for call, then in calls.items()) + allow
    return _op(LOAD, ARCH) + _when(EQUAL, AUDIT_ARCH[machine], native) + _op(RETURN, KILL)


def profile() -> str:
    """Error numbers are Linux's, spelt out because the engine's client may be on another system."""

    def rule(names: list[str], error: int, *args: dict[str, object]) -> dict[str, object]:
        return {"names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": error, "args": args}

    def masked(index: int, mask: int, value: int) -> dict[str, object]:
        return {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}

    sockets, last = ["socket", "socketpair"], max(FAMILIES)
    rules = [
        rule(list(REFUSED), 1),
        rule(list(ABSENT), 38),
        rule(["clone"], 1, masked(0, CLONE_NEWUSER, CLONE_NEWUSER)),
        *(rule(["ioctl"], 1, masked(1, 0xFFFFFFFF, request)) for request in TYPING),
        *(rule(sockets, 97, masked(0, 0xFFFFFFFF, n)) for n in range(last) if n not in FAMILIES),
        rule(sockets, 97, {"index": 0, "op": "SCMP_CMP_GT", "value": last}),
    ]
    return json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules})


def _op(code: int, value: int, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, skip_if_false, value)


def _when(test: int, value: int, then: bytes) -> bytes:
    return _op(test, value, len(then) // 8) + then
