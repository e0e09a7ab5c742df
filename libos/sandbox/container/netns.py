"""A script, `netns.py PID PORT...`: bind ports in PID's network and send them back over stdin."""

import _socket  # `socket` takes as long to import as Python does to start
import ctypes
import fcntl
import os
import sys

NS_GET_USERNS = 0xB701
IP_FREEBIND = 15


def join(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def main(pid: str, *ports: str) -> None:
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    if os.path.samestat(os.fstat(network), os.stat("/proc/self/ns/net")):
        sys.exit("it shares the host's network")
    owner = fcntl.ioctl(network, NS_GET_USERNS)
    if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
        join(owner)
    join(network)
    channel = _socket.socket(fileno=0)
    for port in ports:
        server = _socket.socket()
        server.setsockopt(_socket.IPPROTO_IP, IP_FREEBIND, 1)  # loopback may not be up yet
        server.bind(("127.0.0.1", int(port)))
        server.listen(1024)
        fd = server.fileno().to_bytes(4, sys.byteorder)
        channel.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fd)])


if __name__ == "__main__":
    main(*sys.argv[1:])
