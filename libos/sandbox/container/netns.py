"""The binder, a script: it binds ports in the network namespaces of other processes.

Its stdin is a socket. A request there is `PID PORT...`, with a socket for the answer, which is
the listening sockets or else the reason why not.
"""

import _signal  # type: ignore[import-not-found]
import _socket  # `socket` and `signal` take as long to import as Python does to start
import ctypes
import fcntl
import os
import sys

NS_GET_USERNS = 0xB701
IP_FREEBIND = 15
LIBC = ctypes.CDLL(None, use_errno=True)


def join(namespace: int) -> None:
    if LIBC.setns(namespace, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def bind(pid: int, *ports: int) -> bytes:
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    if os.path.samestat(os.fstat(network), os.stat("/proc/self/ns/net")):
        raise OSError("it shares the host's network")
    owner = fcntl.ioctl(network, NS_GET_USERNS)
    if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
        join(owner)
    join(network)
    fds = b""
    for port in ports:
        server = _socket.socket()
        server.setsockopt(_socket.IPPROTO_IP, IP_FREEBIND, 1)  # loopback may not be up yet
        server.bind(("127.0.0.1", port))
        server.listen(1024)
        fds += server.detach().to_bytes(4, sys.byteorder)
    return fds


def answer(request: bytes, asker: _socket.socket) -> None:
    try:
        fds = bind(*map(int, request.split()))
        asker.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])
    except OSError as error:
        asker.send(str(error).encode())


def serve() -> None:
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    requests = _socket.socket(fileno=0)
    while (message := requests.recvmsg(4096, _socket.CMSG_LEN(4)))[0]:
        asker = int.from_bytes(message[1][0][2], sys.byteorder)
        if not os.fork():  # a namespace that has been joined can't be left
            answer(message[0], _socket.socket(fileno=asker))
            return
        os.close(asker)


if __name__ == "__main__":
    if not os.fork():  # so that libos has no child to wait for
        serve()
    os._exit(0)
